# For .gitlab-ci.yml. Set FLATNESS_SERVER, FLATNESS_TOKEN (masked) and FLATNESS_SOURCE (git+URL of flatness) as variables.
robustness:
  image: python:3.11
  before_script:
    - pip install "$FLATNESS_SOURCE"
  script:
    - >
      flatness check model.pt --baseline main --dataset fashion-mnist --junit flatness.xml
      --label "commit=$CI_COMMIT_SHA" --label "branch=$CI_COMMIT_REF_NAME"
  artifacts:
    when: always
    reports:
      junit: flatness.xml
