# Runs the tests. $install is empty unless the project has to be built again.
for conda in /opt/miniconda3 /opt/conda; do
    if [ -f "$conda/bin/activate" ] && [ -d "$conda/envs/testbed" ]; then
        . "$conda/bin/activate"
        conda activate testbed
        # A user's own image has no such environment, and the benchmark's install command is not for it.
        # With no network pip cannot fetch build tools, so try those at hand (its 0 does mean "no isolation").
        (eval "$install") || (export PIP_NO_BUILD_ISOLATION=0 && eval "$install")
        break
    fi
done
# Before the reports are asked for, as it may set the same variables.
eval "$prelude"
mkdir -p "$reports" && : >"$reports/started"
export TASKBAY_REPORT="$reports/pytest.xml"
# Options in the environment also reach a pytest that is itself under test, so an argument is preferred.
case "$command" in
*TASKBAY_REPORT*) ;;
*) export PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} '--junitxml=$TASKBAY_REPORT'" ;;
esac
if [ -n "$node_reports" ]; then
    hook=$reports/node_reports.cjs
    printf %s "$node_reports" >"$hook"
    # Node reads quotes there only from version 12 on.
    case "$hook" in *" "*) hook="\"$hook\"" ;; esac
    export NODE_OPTIONS="${NODE_OPTIONS:+$NODE_OPTIONS }--require $hook"
fi
echo '>>>>> Start Test Output'
(eval "$command")
status=$?
printf '\n%s\n' '>>>>> End Test Output'
exit $status
