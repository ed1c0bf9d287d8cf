# [FOLDER] Runs the tests. With a folder, the reward files are links that lead there by way of
# descriptor 7, which the tests inherit and the processes that the agent left behind do not have.
if [ $# -gt 0 ]; then
    mkdir -m 777 "$1" && exec 7<"$1"
    ln -sf /proc/self/fd/7/reward.json /proc/self/fd/7/reward.txt /logs/verifier/
fi
/tests/test.sh >/logs/verifier/test-stdout.txt 2>&1
[ ! -L /logs/verifier/reward.json ] || [ ! -L /logs/verifier/reward.txt ] || echo links-intact
# A date in the future says nothing about when the file was written.
cd /logs/verifier && rm -rf .ended && true >.ended
[ reward.json -nt reward.txt ] && [ ! reward.json -nt .ended ] || echo json-is-older
