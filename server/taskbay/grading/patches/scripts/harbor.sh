# tests/test.sh of an exported task. With no reward file, Harbor reports an error and not a 0.
for python in /opt/miniconda3/bin/python /opt/conda/bin/python /usr/bin/python3 python3 python; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
        # Isolated, so that no module of the repository is imported in place of a standard one.
        launch='import runpy, sys; sys.path.insert(0, "/tests"); runpy.run_module("taskbay.grading.patches.verifier", run_name="__main__")'
        exec "$python" -I -X utf8 -c "$launch" "$grader" /tests/suite.json "$patch" /logs/verifier
    fi
done
echo "this task's verifier needs Python 3.10 or later in the image" >&2
exit 1
