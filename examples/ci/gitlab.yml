# For .gitlab-ci.yml. Set the variables GATE_SOURCE (the git URL of flatness) and GATE_REF (a tag or a branch), and for
# a server FLATNESS_SERVER and FLATNESS_TOKEN (masked). docs/recipes.md explains the rest.
.flatness:
  image: python:3.11
  variables:
    GATE_MODEL: model.pt
    GATE_PROMOTE: passed
    GATE_REQUIRE_BASELINE: "false" # make it "true" after the first run on the default branch
    FLATNESS_DATASET: fashion-mnist
    FLATNESS_BASELINE: main
    FLATNESS_CACHE_DIR: .flatness/cache
  cache:
    key: flatness-$FLATNESS_BASELINE
    paths: [.flatness]
    unprotect: true # or else other branches would not see the protected branch's cache
    policy: pull
  before_script:
    - tools=$(mktemp -d)
    - git clone --quiet --depth 1 --branch "$GATE_REF" -- "$GATE_SOURCE" "$tools/source"
    - python3 -m venv "$tools/venv"
    - '"$tools/venv/bin/python" "$tools/source/examples/ci/install.py"'
  script:
    - '"$tools/venv/bin/python" "$tools/source/examples/ci/gate.py"'
  artifacts:
    when: always
    reports:
      junit: flatness.xml

robustness:
  extends: .flatness
  rules:
    - if: $CI_MERGE_REQUEST_LABELS =~ /(^|,)accept-regression(,|$)/
      variables:
        GATE_ACCEPT: "true"
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

# To accept a regression, run a pipeline on the default branch with the variable GATE_ACCEPT set to true.
robustness-baseline:
  extends: .flatness
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  resource_group: flatness # one promotion at a time
  cache:
    policy: pull-push
