# Lists the processes that have outlived their command, by id and start time. It leaves out our own shells,
# and the idle command that an entrypoint ends in, but not what the entrypoint started before that.
is_ours() {
    case $(tr '\0' ' ' <"/proc/$1/cmdline") in
    'sleep infinity ' | 'sh -c : >'*'; exec sleep infinity ') echo idle ;;
    'sh -s ' | '/bin/sh -s ') echo shell ;;
    esac
}
for stat in /proc/[0-9]*/stat; do
    { read -r pid fields <"$stat"; } 2>/dev/null || continue
    set -- ${fields##*) }
    [ "$1" != Z ] && [ "$2" != 0 ] || continue
    if [ "$2" = 1 ]; then
        [ -n "$(is_ours "$pid")" ] || echo "program:$pid:${20}"
    elif [ "$(is_ours "$2")" = idle ]; then
        echo "program:$pid:${20}"
    fi
done 2>/dev/null
:
