# FILE SECONDS COMMAND... Starts the image's entrypoint, and waits for the file that shows it has reached
# its command. Some never do, because they end in a server of their own.
ready=$1 tenths=$(($2 * 10))
shift 2
"$@" >>/logs/agent/entrypoint.txt 2>&1 &
while [ ! -e "$ready" ] && [ $((tenths -= 1)) -ge 0 ]; do
    if ! kill -0 $! 2>/dev/null; then
        wait $! || { tail /logs/agent/entrypoint.txt; exit 1; }
        break
    fi
    sleep 0.1
done
# Under Harbor the agent cannot read what the entrypoint printed, such as a password that it made up.
true >/logs/agent/entrypoint.txt
rm -f "$ready" /logs/agent/entrypoint.txt
