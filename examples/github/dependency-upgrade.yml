# Judges the pull requests of Dependabot and Renovate. Each side gets its own pins of the packages
# that differ. A new release is code that nobody here has read, so the token can only read, and
# fork-publish.yml posts the report. If you have fork-measure.yml, it does this job already.
name: Training speed
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]
permissions:
  contents: read
  pull-requests: read
jobs:
  upgrade:
    if: contains(fromJSON('["dependabot[bot]", "renovate[bot]"]'), github.event.pull_request.user.login)
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0
          persist-credentials: false
      # With a lock file, install from that instead, and put its environment's bin in GITHUB_PATH.
      - run: pip install -r requirements.txt
      - uses: OWNER/trainpace@v1
        with:
          arguments: --budget 10m
          rule-out: 10%  # so that an upgrade which was not measured is not merged by itself
          post: false
