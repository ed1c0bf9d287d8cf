# Process 1 of a sandbox. Nothing inside can signal it, and it reaps orphans whenever it waits.
# Each line on stdin names a pair of pipes to start a channel on.
exec >/dev/null 2>&1
while :; do
    # The shell frees this loop by killing its parent. As a background job it would ignore SIGINT.
    (
        read -r tb_pipes || exit
        exec <"/dev/.taskbay/$tb_pipes.in" >"/dev/.taskbay/$tb_pipes.out"
        /bin/sh -c 'kill -9 $PPID; echo; exec /bin/sh -s'
        exit
    )
done
