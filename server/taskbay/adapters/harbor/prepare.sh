# FOLDER... Makes the log folders, and says whether the image brings a /tests of its own.
set -- /logs/agent /logs/verifier /logs/artifacts "$@"
mkdir -p "$@" && chmod 777 "$@" || exit
for entry in /tests/* /tests/.[!.]*; do
    [ ! -e "$entry" ] || echo has-tests
done
