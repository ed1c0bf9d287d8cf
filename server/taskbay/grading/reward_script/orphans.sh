# Lists the processes that have outlived their command, by id and start time.
for stat in /proc/[0-9]*/stat; do
    { read -r pid fields <"$stat"; } 2>/dev/null || continue
    set -- ${fields##*) }
    [ "$2" != 1 ] || [ "$1" = Z ] || echo "orphan:$pid:${20}"
done
