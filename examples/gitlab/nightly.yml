# Measures the main branch each night, judges it against the history that sync keeps on a branch,
# and keeps the nightly issues. Include this file in .gitlab-ci.yml, and then:
#  - add a schedule for the main branch under Build > Pipeline schedules;
#  - under Settings > CI/CD > Job token permissions, allow Git push requests, for sync. On a GitLab
#    without that setting, give sync a --remote with a token that has the scope write_repository;
#  - add GITLAB_TOKEN as gitlab-ci.yml says, which keeps it from the job that measures.
.trainpace-nightly:
  image: python:3.12
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"
  resource_group: trainpace-nightly
  variables:
    TRAINPACE_SOURCE: git+https://github.com/OWNER/trainpace@v1
  before_script:
    - python -I -m venv /tmp/trainpace
    - /tmp/trainpace/bin/pip install --quiet "$TRAINPACE_SOURCE"
    - ln -s /tmp/trainpace/bin/trainpace /usr/local/bin/

nightly:measure:
  extends: .trainpace-nightly
  variables:
    GIT_DEPTH: "0"
  script:
    - pip install -r requirements.txt
    - git fetch origin "+$CI_DEFAULT_BRANCH:refs/remotes/origin/$CI_DEFAULT_BRANCH"
    # Exit code 1 is a crash or a verdict, and the next job reports it and gates.
    - trainpace run || test $? = 1
    - trainpace sync
    - trainpace check --confirm --bisect --output report.json || test $? = 1
    - trainpace sync || echo "What confirming measured was not saved."
  artifacts:
    when: always
    paths: [report.json]

nightly:publish:
  extends: .trainpace-nightly
  needs: ["nightly:measure"]
  variables:
    GIT_STRATEGY: none
  environment:
    name: trainpace
    action: access
  script:
    - trainpace publish gitlab report.json --output published.json
    - python -I -c 'import json, sys; sys.exit(not json.load(open("published.json"))["passed"])'
