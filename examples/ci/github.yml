# A workflow for .github/workflows/. In your own repository, write `uses: OWNER/flatness@REF` in place of `uses: ./`.
name: robustness
on: pull_request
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
          server: ${{ vars.FLATNESS_SERVER }}
          token: ${{ secrets.FLATNESS_TOKEN }}
      - if: always()
        env:
          VERDICT: ${{ steps.gate.outputs.verdict }}
        run: echo "The verdict is $VERDICT"
