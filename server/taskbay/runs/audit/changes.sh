# mark|list MARKER: Notes the time, or lists the files that were written since.
need find
# A moved or unpacked file keeps its date, which only -cnewer sees through. BusyBox lacks it, and counts seconds.
newer=-cnewer pause=0.02
find . -prune -cnewer . >/dev/null || newer=-newer pause=1
if [ "$1" = mark ]; then
    true >"$2" && sleep "$pause"
else
    walk -type f "$newer" "$2" -print
    [ -e "$2" ]
fi
