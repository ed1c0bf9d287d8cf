# Makes the folders that Harbor mounts, and says whether the image brings a /tests of its own.
mkdir -p /logs/agent /logs/verifier /logs/artifacts && chmod 777 /logs/agent /logs/verifier /logs/artifacts || exit
for entry in /tests/* /tests/.[!.]*; do
    [ ! -e "$entry" ] || echo has-tests
done
