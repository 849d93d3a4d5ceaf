name: flatness check
description: Fail when a checkpoint is less robust, or sharper, than its baseline. docs/recipes.md explains the inputs.
inputs:
  model:
    description: A TorchScript or torch.export file, or a model that has to be built, which installs torch.
    required: true
  dataset:
    description: A built-in or uploaded name, a folder, or an .npz, Parquet, ZIP, tar or CSV file.
    required: true
  baseline:
    description: A baseline's name, or files of one recipe's runs, one a line. Empty checks only the policy's limits.
    default: main
  server:
    description: A flatness server. Without one, the runner does the work.
    default: ""
  token:
    description: The server's token. Give it from a secret.
    default: ""
  options:
    description: More options of `flatness check`, such as `--epsilon 8/255 --examples 512`.
    default: ""
  fail-on-undecided:
    description: Whether a check that cannot tell fails the step.
    default: "true"
  promote:
    description: When the default branch's model becomes the baseline. never, first (if there is none) or passed.
    default: never
  accept:
    description: Let a regression through. On the default branch, the model becomes the baseline.
    default: "false"
  require-baseline:
    description: With `promote`, fail if the baseline is missing, and do not take that for a first run.
    default: "false"
  torch-index:
    description: The URL of a package index to take torch from, such as PyTorch's index of CPU builds.
    default: ""
  requirements:
    description: A pip requirements file, for what the code of `--architecture` imports.
    default: ""
outputs:
  verdict:
    description: passed, regressed, undecided or error. With `promote`, also first or accepted.
    value: ${{ steps.check.outputs.verdict }}
  promoted:
    description: Whether the model became the baseline, true or false.
    value: ${{ steps.check.outputs.promoted }}
  url:
    description: The check's page, on a server.
    value: ${{ steps.check.outputs.url }}
runs:
  using: composite
  # Inputs reach the scripts as variables, so that none is ever read as shell code.
  steps:
    - name: Look for a Python that the locked versions support
      id: runner
      shell: bash
      run: |
        if python3 -c 'import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
          echo "python=python3" >>"$GITHUB_OUTPUT"
        fi
    - id: python
      if: steps.runner.outputs.python == ''
      uses: actions/setup-python@v5
      with:
        python-version: "3.11"
        update-environment: false
    - name: Install flatness
      id: install
      shell: bash
      env:
        PYTHON: ${{ steps.runner.outputs.python || steps.python.outputs.python-path }}
        GATE_MODEL: ${{ inputs.model }}
        GATE_OPTIONS: ${{ inputs.options }}
        GATE_TORCH_INDEX: ${{ inputs.torch-index }}
        GATE_REQUIREMENTS: ${{ inputs.requirements }}
        FLATNESS_BASELINE: ${{ inputs.baseline }}
        FLATNESS_SERVER: ${{ inputs.server }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/flatness"
        "$RUNNER_TEMP/flatness/bin/python" "$GITHUB_ACTION_PATH/examples/ci/install.py"
        "$RUNNER_TEMP/flatness/bin/python" "$GITHUB_ACTION_PATH/examples/ci/gate.py" plan
    - name: Restore the baseline
      if: inputs.server == '' && inputs.promote != 'never'
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.install.outputs.baselines }}
        key: flatness-baseline-${{ steps.install.outputs.key }}
        restore-keys: flatness-baseline-${{ steps.install.outputs.prefix }}
    - name: Restore measurements
      if: inputs.server == ''
      uses: actions/cache/restore@v4
      with:
        path: ${{ steps.install.outputs.measurements }}
        key: flatness-measurements-${{ steps.install.outputs.key }}
        restore-keys: flatness-measurements-${{ steps.install.outputs.prefix }}
    - name: Check
      id: check
      shell: bash
      env:
        GATE_MODEL: ${{ inputs.model }}
        GATE_OPTIONS: ${{ inputs.options }}
        GATE_FAIL_ON_UNDECIDED: ${{ inputs.fail-on-undecided }}
        GATE_PROMOTE: ${{ inputs.promote }}
        GATE_ACCEPT: ${{ inputs.accept }}
        GATE_REQUIRE_BASELINE: ${{ inputs.require-baseline }}
        GATE_DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
        FLATNESS_DATASET: ${{ inputs.dataset }}
        FLATNESS_BASELINE: ${{ inputs.baseline }}
        FLATNESS_SERVER: ${{ inputs.server }}
        FLATNESS_TOKEN: ${{ inputs.token }}
      run: |
        "$RUNNER_TEMP/flatness/bin/python" "$GITHUB_ACTION_PATH/examples/ci/gate.py"
    # Only the default branch saves. Every branch can read its caches, and a branch's own would hide newer ones.
    - name: Save the baseline
      if: inputs.server == '' && steps.check.outputs.promoted == 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.install.outputs.baselines }}
        key: flatness-baseline-${{ steps.install.outputs.key }}
    - name: Save measurements
      if: always() && steps.check.outputs.measured == 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ steps.install.outputs.measurements }}
        key: flatness-measurements-${{ steps.install.outputs.key }}
