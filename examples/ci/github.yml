# A workflow for .github/workflows/. In your own repository, write `uses: OWNER/flatness@REF` in place of `uses: ./`.
# It works with a server and without one. docs/recipes.md explains it.
name: robustness
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
  push:
    branches: [main]
  schedule:
    - cron: "17 4 * * 1,4" # GitHub evicts a cache that is unused for a week
  workflow_dispatch:
    inputs:
      accept:
        description: Make this model the baseline, even if it regressed
        type: boolean
permissions:
  contents: read
concurrency: robustness-${{ github.ref }} # one promotion at a time
jobs:
  flatness:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      - id: gate
        uses: ./
        with:
          model: model.pt
          dataset: fashion-mnist
          baseline: main
          promote: passed
          accept: ${{ inputs.accept || contains(github.event.pull_request.labels.*.name, 'accept-regression') }}
          require-baseline: false # make it true after the first run on main
          server: ${{ vars.FLATNESS_SERVER }}
          token: ${{ secrets.FLATNESS_TOKEN }}
          torch-index: ${{ vars.TORCH_INDEX }}
      - if: always()
        env:
          VERDICT: ${{ steps.gate.outputs.verdict }}
        run: echo "The verdict is $VERDICT"
