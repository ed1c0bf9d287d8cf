# Turns what install.sh made into the layout $1, with the project in $2 if that is given.
. /build/common.sh
workdir=${2:-/testbed}
if [ "$workdir" != /testbed ]; then mkdir -p "$(dirname "$workdir")" && mv /testbed "$workdir"; fi
cd "$workdir"

conda() {
    mkdir -p "$1/bin" "$1/envs/testbed/bin"
    echo "conda() { export PATH=$1/envs/\$2/bin:\$PATH; }" >"$1/bin/activate"
    mv /usr/bin/pytest "$1/envs/testbed/bin/"
    ln -s /usr/bin/python3 "$1/envs/testbed/bin/python"
}
case $1 in
miniconda) conda /opt/miniconda3 ;;
conda) conda /opt/conda ;;
go) install /build/standin.py /usr/local/bin/go ;;
pictures) mkdir -p /swebench/image_assets/test_patch && echo zq_secret >/swebench/image_assets/test_patch/expected.png ;;
scaleswe) git checkout --quiet --force next ;;
swesmith)
    conda /opt/miniconda3
    fix
    printf '\n\ndef test_adds():\n    assert add(2, 3) == 5\n' >>tests/test_calc.py
    commit sound
    python3 -c 'import calc'
    ;;
multiswe)
    install /build/standin.py /usr/local/bin/mvn
    git diff base next >/home/fix.patch
    echo zq_secret >/home/test.patch
    printf '%s\n' 'set -e' 'cd /home/gson' 'git apply /home/test.patch /home/fix.patch' 'mvn test' >/home/fix-run.sh
    ;;
r2e)
    python3 -m venv --without-pip --system-site-packages .venv
    mkdir /r2e_tests
    cp tests/test_calc.py /r2e_tests/test_1.py
    printf '\n\ndef test_%s():\n    assert %s\n' zq_secret 'add(2, 3) == 5' always_fails 0 >>/r2e_tests/test_1.py
    echo '.venv/bin/python -m pytest -rA r2e_tests' >run_tests.sh
    echo zq_secret >expected_test_output.json
    ;;
esac
