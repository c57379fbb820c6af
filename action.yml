name: trainpace
description: Says whether a change made training slower, hungrier or worse, and posts the verdict.
branding: {icon: activity, color: purple}

inputs:
  command:
    description: >-
      compare or check, which measure, publish and gate; publish, for a report that exists;
      run or sync; or install, which only puts trainpace on PATH.
    default: compare
  arguments:
    description: Flags for the command. They are split at spaces, minding quotes, and never expanded.
    default: ""
  rule-out:
    description: For compare, also fail unless a worsening beyond this, such as 10%, is ruled out.
    default: ""
  name:
    description: Keeps this job's comment, status and artifact apart from those of other jobs.
    default: ""
  report:
    description: For publish, the report's file.
    default: ""
  label:
    description: The pull request label that accepts a slowdown; empty for none.
    default: accept-slowdown
  post:
    description: With false, only the step summary is written, as where another workflow publishes.
    default: "true"
  token:
    description: For publishing and for sync. No step that runs your code gets it.
    default: ${{ github.token }}
  working-directory:
    description: Where the command runs.
    default: .
  extras:
    description: The extras to install, such as postgres or web,ray.
    default: ""
  executable:
    description: A trainpace that is already installed, to use in place of installing one.
    default: ""

outputs:
  verdict:
    description: The report's verdict, after the label.
    value: ${{ steps.publish.outputs.verdict }}
  passed:
    description: Whether the gate holds, as true or false.
    value: ${{ steps.publish.outputs.passed }}
  url:
    description: The comment's address.
    value: ${{ steps.publish.outputs.url }}
  report:
    description: The JSON report's file.
    value: ${{ steps.prepare.outputs.report }}

# Inputs reach the scripts through env alone, so that none is ever read as shell text.
runs:
  using: composite
  steps:
    - id: prepare
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TRAINPACE_COMMAND: ${{ inputs.command }}
        TRAINPACE_ARGUMENTS: ${{ inputs.arguments }}
        TRAINPACE_RULE_OUT: ${{ inputs.rule-out }}
        TRAINPACE_NAME: ${{ inputs.name }}
        TRAINPACE_REPORT: ${{ inputs.report }}
        TRAINPACE_EXECUTABLE: ${{ inputs.executable }}
      run: |
        fail() { echo "::error::trainpace: $1"; exit 2; }
        case "$TRAINPACE_COMMAND" in
          compare | check | run | sync | install) ;;
          publish) [ -n "$TRAINPACE_REPORT" ] || fail "publish needs the input 'report'" ;;
          *) fail "the input 'command' must be compare, check, publish, run, sync or install" ;;
        esac
        [[ "$TRAINPACE_NAME" =~ ^[A-Za-z0-9._-]*$ ]] ||
          fail "the input 'name' may hold only letters, digits, '.', '_' and '-'"
        [ -z "$TRAINPACE_RULE_OUT" ] || [ "$TRAINPACE_COMMAND" = compare ] ||
          fail "the input 'rule-out' is only for compare"

        key=$(printf '%s\0' "$GITHUB_WORKFLOW" "$GITHUB_JOB" "$GITHUB_SHA" "$PWD" \
          "$TRAINPACE_COMMAND" "$TRAINPACE_NAME" "$TRAINPACE_ARGUMENTS" "$TRAINPACE_RULE_OUT" |
          cksum | tr ' ' -)
        folder="$RUNNER_TEMP/trainpace/$key"
        rm -rf "$folder"
        mkdir -p "$folder"
        touch "$folder/arguments"
        if [[ "$TRAINPACE_ARGUMENTS" =~ [^[:space:]] ]]; then
          xargs printf '%s\0' <<<"$TRAINPACE_ARGUMENTS" >"$folder/arguments" ||
            fail "the input 'arguments' has a quote that is not closed"
        fi
        [ -z "$TRAINPACE_RULE_OUT" ] ||
          printf '%s\0' "--rule-out=$TRAINPACE_RULE_OUT" >>"$folder/arguments"

        # In a container job the workspace belongs to the runner's user, and actions/checkout
        # trusts it only for its own calls. Before 2.38, git takes this from no variable or flag.
        if [[ "$(LC_ALL=C git rev-parse 2>&1)" == *safe.directory* ]]; then
          while IFS= read -r -d '' dot_git; do
            git config --file "$folder/trust" --add safe.directory "$(cd "${dot_git%/.git}" && pwd -P)"
          done < <(find "$GITHUB_WORKSPACE/" -name .git -prune -print0)
          [ ! -e "$folder/trust" ] ||
            { echo; cat "$folder/trust"; } >>"${GIT_CONFIG_GLOBAL:-$HOME/.gitconfig}"
        fi

        python=""
        for name in python3 python python3.14 python3.13 python3.12 python3.11; do
          if "$name" -I -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            python=$(command -v "$name")
            break
          fi
        done
        {
          echo "folder=$folder"
          echo "report=$folder/report.json"
          echo "key=trainpace-$GITHUB_SHA-$key"
          echo "artifact=trainpace-$TRAINPACE_COMMAND${TRAINPACE_NAME:+-$TRAINPACE_NAME}"
          echo "python=${python:-${TRAINPACE_EXECUTABLE:+unneeded}}"
        } >>"$GITHUB_OUTPUT"

    - id: python
      if: steps.prepare.outputs.python == ''
      uses: actions/setup-python@v6
      with:
        python-version: "3.12"
        update-environment: false  # training keeps the job's own Python

    - id: install
      shell: bash
      env:
        TRAINPACE_PYTHON: ${{ steps.prepare.outputs.python || steps.python.outputs.python-path }}
        TRAINPACE_FETCHED: ${{ steps.python.outputs.python-path }}
        TRAINPACE_EXTRAS: ${{ inputs.extras }}
        TRAINPACE_EXECUTABLE: ${{ inputs.executable }}
      run: |
        home="$RUNNER_TEMP/trainpace"
        if [ -n "$TRAINPACE_EXECUTABLE" ]; then
          executable=$(command -v -- "$TRAINPACE_EXECUTABLE") ||
            { echo "::error::trainpace: the input 'executable' names no program"; exit 2; }
          [[ "$executable" == /* ]] || executable="$PWD/$executable"
        else
          [[ "$TRAINPACE_EXTRAS" =~ ^[a-z,]*$ ]] ||
            { echo "::error::trainpace: write the input 'extras' like postgres,web"; exit 2; }
          # An environment of its own, so that its NumPy does not replace the one under test.
          if [ ! -d "$home/env" ]; then
            # setup-python's builds find their libpython unaided only on hosted runners.
            {
              [ -z "$TRAINPACE_FETCHED" ] ||
                printf "export LD_LIBRARY_PATH=\${LD_LIBRARY_PATH:+\$LD_LIBRARY_PATH:}%q\n" \
                  "${TRAINPACE_FETCHED%/bin/*}/lib"
              echo 'exec "$@"'
            } >"$home/with-libpython"
            bash "$home/with-libpython" "$TRAINPACE_PYTHON" -I -m venv "$home/env"
          fi
          if [ ! -e "$home/env/has-$TRAINPACE_EXTRAS" ]; then
            bash "$home/with-libpython" "$home/env/bin/python" -I -m pip install --quiet \
              --disable-pip-version-check \
              "$GITHUB_ACTION_PATH${TRAINPACE_EXTRAS:+[$TRAINPACE_EXTRAS]}"
            touch "$home/env/has-" "$home/env/has-$TRAINPACE_EXTRAS"
          fi
          executable="$home/start"
          printf '#!%s\nexec %q %q %q "$@"\n' "$BASH" "$BASH" "$home/with-libpython" \
            "$home/env/bin/trainpace" >"$executable"
          chmod +x "$executable"
        fi
        mkdir -p "$home/bin"
        [ "$executable" = "$home/bin/trainpace" ] || ln -sf "$executable" "$home/bin/trainpace"
        echo "$home/bin" >>"$GITHUB_PATH"

    # A label changes the gate and not the code, so the commit's last measurement stands.
    - if: inputs.command == 'compare' && (github.event.action == 'labeled' || github.event.action == 'unlabeled')
      uses: actions/cache/restore@v5
      with:
        path: ${{ steps.prepare.outputs.report }}
        key: ${{ steps.prepare.outputs.key }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.prepare.outputs.key }}-

    - id: measure
      if: inputs.command == 'compare' || inputs.command == 'check' || inputs.command == 'run'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TRAINPACE_COMMAND: ${{ inputs.command }}
        TRAINPACE_FOLDER: ${{ steps.prepare.outputs.folder }}
        TRAINPACE_DEFAULT_BRANCH: ${{ github.event.repository.default_branch }}
      run: |
        if [ -s "$TRAINPACE_FOLDER/report.json" ]; then
          echo "Only a label changed, so this commit's last measurement is used again."
          exit 0
        fi
        if git config --get-regexp '^http\..*extraheader$' >/dev/null 2>&1; then
          echo "::warning::trainpace: the code under test can read the token that" \
            "actions/checkout left in git's configuration; give it 'persist-credentials: false'"
        fi
        arguments=()
        while IFS= read -r -d '' word; do arguments+=("$word"); done <"$TRAINPACE_FOLDER/arguments"
        # A shallow checkout does not show the main branch. compare goes by the pull request's target.
        if [ "$TRAINPACE_COMMAND" != compare ] && [ -n "$TRAINPACE_DEFAULT_BRANCH" ]; then
          export TRAINPACE_MAIN_BRANCH="${TRAINPACE_MAIN_BRANCH:-$TRAINPACE_DEFAULT_BRANCH}"
        fi
        # The report quotes this command, so the file has a name that works on any machine.
        code=0
        trainpace "$TRAINPACE_COMMAND" "${arguments[@]}" --format json --output trainpace-report.json ||
          code=$?
        [ "$code" -le 1 ] || exit "$code"
        mv trainpace-report.json "$TRAINPACE_FOLDER/report.json"
        echo "code=$code" >>"$GITHUB_OUTPUT"

    - if: inputs.command == 'compare' && github.event_name == 'pull_request' && steps.measure.outputs.code != ''
      uses: actions/cache/save@v5
      with:
        path: ${{ steps.prepare.outputs.report }}
        key: ${{ steps.prepare.outputs.key }}-${{ github.run_id }}-${{ github.run_attempt }}

    - if: inputs.command == 'compare' || inputs.command == 'check'
      uses: actions/upload-artifact@v7
      # Neither a full quota nor Enterprise Server, which refuses this version, withholds the verdict.
      continue-on-error: true
      with:
        name: ${{ steps.prepare.outputs.artifact }}
        path: ${{ steps.prepare.outputs.report }}
        overwrite: true

    - id: publish
      if: inputs.command == 'compare' || inputs.command == 'check' || inputs.command == 'publish'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GITHUB_TOKEN: ${{ inputs.token }}
        TRAINPACE_COMMAND: ${{ inputs.command }}
        TRAINPACE_FOLDER: ${{ steps.prepare.outputs.folder }}
        TRAINPACE_NAME: ${{ inputs.name }}
        TRAINPACE_LABEL: ${{ inputs.label }}
        TRAINPACE_POST: ${{ inputs.post }}
        TRAINPACE_REPORT: ${{ inputs.report }}
      run: |
        arguments=("--name=$TRAINPACE_NAME" "--label=$TRAINPACE_LABEL")
        [ "$TRAINPACE_POST" != false ] || arguments+=(--summary-only)
        if [ "$TRAINPACE_COMMAND" = publish ]; then
          cp -- "$TRAINPACE_REPORT" "$TRAINPACE_FOLDER/report.json"
          while IFS= read -r -d '' word; do arguments+=("$word"); done <"$TRAINPACE_FOLDER/arguments"
        fi
        if ! trainpace publish github "$TRAINPACE_FOLDER/report.json" "${arguments[@]}"; then
          # Trouble at GitHub must not block a merge. Elsewhere, publishing is the job's purpose.
          [ "$TRAINPACE_COMMAND" = compare ] || exit 2
          echo "::warning::trainpace: the report could not be published; its verdict stands"
        fi

    - if: inputs.command == 'sync'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        TRAINPACE_TOKEN: ${{ inputs.token }}
        TRAINPACE_FOLDER: ${{ steps.prepare.outputs.folder }}
      run: |
        # The token is git's for this one command, and is written to no file.
        key="http.$GITHUB_SERVER_URL/.extraheader"
        if [ -n "$TRAINPACE_TOKEN" ] && ! git config --get "$key" >/dev/null; then
          basic=$(printf 'x-access-token:%s' "$TRAINPACE_TOKEN" | base64 | tr -d '\n')
          echo "::add-mask::$basic"
          # This is how `git -c` hands settings on. GIT_CONFIG_COUNT would need git 2.31.
          setting="'$key=Authorization: basic $basic'"
          export GIT_CONFIG_PARAMETERS="${GIT_CONFIG_PARAMETERS:+$GIT_CONFIG_PARAMETERS }$setting"
        fi
        arguments=()
        while IFS= read -r -d '' word; do arguments+=("$word"); done <"$TRAINPACE_FOLDER/arguments"
        trainpace sync "${arguments[@]}"

    - name: Gate
      if: inputs.command == 'compare' || inputs.command == 'check'
      shell: bash
      env:
        TRAINPACE_PASSED: ${{ steps.publish.outputs.passed }}
        TRAINPACE_CODE: ${{ steps.measure.outputs.code }}
      run: |
        # publish has seen the labels. If it got nowhere, the command's own exit code decides.
        case "$TRAINPACE_PASSED/$TRAINPACE_CODE" in
          true/* | /0) ;;
          *) echo "::error::trainpace: the gate is broken; the job's summary says why"; exit 1 ;;
        esac
