# TOP ... The start of each script. Nothing outside TOP is read or written.
top=$1
shift
LC_ALL=C
export LC_ALL
exec 2>/dev/null
need() {
    for tool; do
        command -v "$tool" >/dev/null || { echo "lacks:$tool"; exit 1; }
    done
}
walk() {
    find "$top" \( -path /proc -o -path /sys -o -path /dev \) -prune -o "$@"
}
