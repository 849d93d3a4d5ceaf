name: flatness check
description: Fail when a checkpoint is less robust, or sharper, than its baseline.
inputs:
  model:
    description: A TorchScript or torch.export file.
    required: true
  dataset:
    description: A built-in or uploaded name, or an .npz, Parquet or ZIP file.
    required: true
  baseline:
    description: A file, or a baseline's name. Empty checks only the policy's limits.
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
outputs:
  verdict:
    description: passed, regressed, undecided or error.
    value: ${{ steps.check.outputs.verdict }}
runs:
  using: composite
  steps:
    - name: Install flatness
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/flatness"
        "$RUNNER_TEMP/flatness/bin/pip" install --quiet --constraint "$GITHUB_ACTION_PATH/requirements.lock" "$GITHUB_ACTION_PATH"
    - name: Check
      id: check
      shell: bash
      # Inputs reach the script as variables, so that none is ever read as shell code.
      env:
        MODEL: ${{ inputs.model }}
        OPTIONS: ${{ inputs.options }}
        FAIL_ON_UNDECIDED: ${{ inputs.fail-on-undecided }}
        FLATNESS_DATASET: ${{ inputs.dataset }}
        FLATNESS_BASELINE: ${{ inputs.baseline }}
        FLATNESS_SERVER: ${{ inputs.server }}
        FLATNESS_TOKEN: ${{ inputs.token }}
      run: |
        read -r -a options <<<"${OPTIONS//$'\n'/ }"
        summary="$RUNNER_TEMP/flatness.md" status=0
        rm -f "$summary"
        "$RUNNER_TEMP/flatness/bin/flatness" check "${options[@]}" --junit flatness.xml --markdown "$summary" \
          --label "commit=$GITHUB_SHA" --label "branch=${GITHUB_HEAD_REF:-$GITHUB_REF_NAME}" -- "$MODEL" || status=$?
        if [ -f "$summary" ]; then cat "$summary" >>"$GITHUB_STEP_SUMMARY"; fi
        verdicts=(passed regressed error undecided)
        echo "verdict=${verdicts[status]:-error}" >>"$GITHUB_OUTPUT"
        if [ "$status" = 3 ] && [ "$FAIL_ON_UNDECIDED" = false ]; then status=0; fi
        exit "$status"
