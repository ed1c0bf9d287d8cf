# The far end of a channel. `sh -s` reads this, then one request at a time:
#     tb_mark=MARK; tb_say begin; tb_VERB ARGUMENTS; tb_say end
# It must work in dash, bash and busybox, and on a full disk. Any variable could be one that the
# image exports, hence the prefix.

exec 2>/dev/null 3<&0
unset tb_mark tb_draft tb_cat
trap '[ -z "$tb_draft" ] || rm -f "$tb_draft"; exit' PIPE

# The image's PATH may start with a folder that a less privileged user can write to.
tb_path=$PATH
tb_safe_path=/usr/bin:/bin:/usr/sbin:/sbin:$PATH
PATH=$tb_safe_path
tb_bash=$(command -v bash)
tb_sh=$(command -v sh)
tb_setsid=$(command -v setsid)
tb_newline='
'

tb_say() {
    printf '%s%s\n' "$tb_mark" "$*"
}

tb_hello() {
    for tb_program in cat head; do
        command -v "$tb_program" >/dev/null || { tb_say error "it has no $tb_program program"; return; }
    done
    tb_say ok
}

# WORKDIR. Prints who we are and the user database, and makes the workdir.
tb_initialize() {
    echo "$(id -u):$(id -g)"
    cat /etc/passwd
    if [ -d "$1" ] || mkdir -p "$1"; then tb_say ok; else tb_say error "Permission denied"; fi
}

# --- Commands ---

# JOB WORKDIR FOLDER [NAME=VALUE]...
tb_enter() {
    tb_shell=$tb_bash
    [ -x "$tb_shell" ] || tb_shell=$tb_sh
    tb_detach=$tb_setsid
    command -v "$tb_detach" >/dev/null || tb_detach=
    [ -d "$2" ] || mkdir -p "$2"
    cd "$3" || return
    export TASKBAY_JOB="$1" PATH="$tb_path"
    shift 3
    [ $# -eq 0 ] || export "$@"
}

# COMMAND, then as tb_enter. Each command has a pipe of its own, so that what it leaves running cannot
# write into a later reply. It runs in the foreground, as a background job would ignore SIGINT.
tb_run() {
    # A pipeline costs two more subshells. Variables need one in any case, as they must not stay set.
    if [ $# -eq 4 ] && tb_open_pipe; then
        tb_start_relay
        tb_job "$@" >&5 2>&1 </dev/null 3<&- 4<&- 5>&-
        exec 5>&-
        PATH=$tb_safe_path
        unset TASKBAY_JOB
        cd /
        tb_finish_relay
    else
        { exec 2>&1 </dev/null 3<&- 4<&-; tb_job "$@"; } |
            { exec 4<&0; tb_start_relay; tb_finish_relay; tb_say end; }
    fi
    exec 4<&-
}

# Opens a pipe from 5 to 4 with no fork. In dash and busybox a here-document is one, and Linux can reopen it.
tb_open_pipe() {
    command exec 4<<END
END
    [ -p /proc/self/fd/4 ] && command exec 5>/proc/self/fd/4
}

# As tb_run.
tb_job() {
    tb_command=$1
    shift
    tb_enter "$@" && tb_launch
    tb_say exit $?
}

tb_launch() {
    # Linux takes no argument over 128 KB, and a character may be four bytes.
    if [ ${#tb_command} -lt 32000 ]; then
        ${tb_detach:+"$tb_detach"} "$tb_shell" -c -- "$tb_command" "${tb_shell##*/}"
    else
        printf %s "$tb_command" | ${tb_detach:+"$tb_detach"} "$tb_shell" -c 'eval "$(command -p cat)"'
    fi
}

# Passes on what comes from 4, and listens for the server's order meanwhile.
tb_start_relay() {
    cat <&4 3<&- 5>&- &
    tb_cat=$!
    tb_obey &
    tb_watcher=$!
}

tb_finish_relay() {
    # Processes that still hold the pipe would die of SIGPIPE with no reader.
    # The reader is made an orphan, so that stopping a later command spares it.
    wait $tb_cat || (cat <&4 >/dev/null 3<&- &)
    kill -9 $tb_watcher
    wait $tb_watcher
    unset tb_cat
}

# An empty line lets go of the pipe. Any other, or the loss of the server, stops the command.
tb_obey() {
    exec >&2 5>&-
    if read -r tb_order <&3 && [ -z "$tb_order" ]; then
        kill -9 $tb_cat
        return
    fi
    # The cat dies last, as the channel waits for it before it kills us.
    kill -STOP $tb_cat
    tb_kill_families $$
    kill -9 $tb_cat
    # The command may have frozen the channel, or left no room in the pipe for its exit code.
    kill -CONT $$
    exec cat <&4 3<&-
}

# COMMAND, then as tb_enter. The program takes over the channel.
tb_spawn() {
    tb_command=$1
    shift
    tb_enter "$@" || exit
    tb_say ok
    exec "$tb_shell" -c -- "$tb_command" 3<&-
}

# JOB HOST PORT. The connection takes over the channel.
tb_connect() {
    export TASKBAY_JOB="$1"
    # BusyBox's cat would wait for the socket with our pipe locked, which freezes whoever reads that.
    tb_pump='echo "${0}ok" >&4; cat <&3 & dd bs=65536 >&4 2>/dev/null; kill $!'
    exec 4>&1
    [ -x "$tb_bash" ] || exec nc "$2" "$3" -e /bin/sh -c "$tb_pump" "$tb_mark"
    exec "$tb_bash" -c 'exec <>"/dev/tcp/$1/$2" >&0 || exit;'"$tb_pump" "$tb_mark" "$2" "$3"
}

# --- Processes ---

# Sets tb_table to PID:PARENT:SESSION words and tb_self to our own id. On Linux it needs no fork.
tb_list_processes() {
    if ! read -r tb_self tb_line </proc/self/stat; then
        tb_self=$(exec sh -c 'echo $PPID')
        tb_table=$(ps -A -o pid= -o ppid= -o pgid= | awk '{ print $1 ":" $2 ":" $3 }')
        return
    fi
    tb_table=
    for tb_stat in /proc/[0-9]*/stat; do
        read -r tb_pid tb_line <"$tb_stat" || continue
        set -- ${tb_line##*) }
        tb_table="$tb_table $tb_pid:$2:$4"
    done
}

# PID... Kills these, their descendants and the sessions that they lead, but not this shell or its relay.
tb_kill_families() {
    tb_list_processes
    tb_doomed=" $* "
    tb_grew=yes
    while [ -n "$tb_grew" ]; do
        tb_grew=
        for tb_row in $tb_table; do
            tb_pid=${tb_row%%:*} tb_session=${tb_row##*:} tb_parent=${tb_row#*:}
            [ "$tb_session" != $$ ] || tb_session=none
            case $tb_doomed in
            *" $tb_pid "*) ;;
            *" ${tb_parent%:*} "* | *" $tb_session "*) tb_doomed="$tb_doomed$tb_pid " tb_grew=yes ;;
            esac
        done
    done
    for tb_pid in $tb_doomed; do
        # A whole group dies at once, which a fork bomb cannot outrun.
        case $tb_pid in 1 | $$ | "$tb_self" | "$tb_cat") ;; *) kill -9 "-$tb_pid" "$tb_pid" ;; esac
    done
}

# JOB, or the start of one. Finds what has left its family by the variable that it inherited.
tb_sweep() {
    if [ -d /proc/self ]; then
        tb_marked=$(grep -l "TASKBAY_JOB=$1" /proc/[0-9]*/environ | cut -d/ -f3)
    else
        tb_marked=$(ps -AEww -o pid= -o command= | awk "/TASKBAY_JOB[=]$1/ { print \$1 }")
    fi
    [ -z "$tb_marked" ] || tb_kill_families $tb_marked
    # With no room left for a command's processes, this shell exits here.
    : | : | : | : | : | : | : | :
    tb_say ok
}

# Only for a sandbox with a process namespace of its own.
tb_kill_all() {
    kill -9 -1
    tb_say ok
}

# --- Files ---

tb_disk() {
    tb_line=$(stat -f -c '%S %b %a %c %d' /) && tb_say ok $tb_line
}

# PATH. Says why there is nothing to be seen there.
tb_absent() {
    tb_folder=${1%/*}
    while [ ! -d "$tb_folder" ] && [ -n "$tb_folder" ]; do
        tb_folder=${tb_folder%/*}
    done
    if [ -x "$tb_folder/" ]; then tb_say missing; else tb_say error "Permission denied"; fi
}

# PATH TEST. Fails, saying why, unless it is a regular file that passes the test.
tb_regular() {
    if [ -d "$1" ]; then tb_say error "Is a directory"
    elif [ ! -e "$1" ]; then tb_absent "$1"
    elif [ ! -f "$1" ]; then tb_say error "Not a regular file"
    elif ! test "$2" "$1"; then tb_say error "Permission denied"
    else return 0
    fi
    return 1
}

# PATH OFFSET LIMIT
tb_read() {
    tb_regular "$1" -r || return
    if [ "$3" -eq 0 ]; then :
    elif [ "$2" -eq 0 ]; then head -c "$3" "$1"
    else tail -c "+$(($2 + 1))" "$1" | head -c "$3"
    fi && tb_say ok
}

# PATH
tb_size() {
    tb_regular "$1" -r || return
    tb_bytes=$(stat -L -c %s "$1" || wc -c <"$1") && tb_say ok $tb_bytes
}

# SIZE. Copies that many bytes of the channel to stdout.
tb_receive() {
    tb_say send >&5
    [ "$1" -eq 0 ] || head -c "$1"
}

# The server repeats the mark after its data. Anything else is data left unread, which must never be run.
tb_confirm() {
    tb_say received
    read -r tb_line && [ "$tb_line" = "$tb_mark" ]
}

# PATH DRAFT SIZE [TEXT]. Output is the cause of a failure.
tb_write() {
    tb_file=$1 tb_hops=0
    while [ -L "$tb_file" ]; do
        [ $((tb_hops += 1)) -lt 40 ] || { tb_say error "Too many levels of symbolic links"; return; }
        tb_link=$(readlink "$tb_file")
        case $tb_link in /*) tb_file=$tb_link ;; *) tb_file=${tb_file%/*}/$tb_link ;; esac
    done
    tb_folder=${tb_file%/*}/
    tb_draft=$tb_folder$2 tb_commit=tb_rename
    if [ -e "$tb_file" ]; then
        tb_regular "$tb_file" -w || return
        if [ ! -w "$tb_folder" ]; then
            tb_draft=/tmp/$2 tb_commit=tb_overwrite
        elif ! tb_copy_attributes 2>/dev/null; then
            tb_commit=tb_overwrite
        fi
    elif [ ! -d "$tb_folder" ]; then
        mkdir -p "$tb_folder" || return
    fi
    shift 2
    tb_fill "$@"
} 2>&1

# SIZE [TEXT]. Fills the draft and commits it.
tb_fill() {
    if [ $# -eq 2 ]; then
        printf %b "$2" >"$tb_draft" && $tb_commit && tb_say ok && return
    elif true >>"$tb_draft"; then
        tb_receive "$1" 5>&1 >"$tb_draft" && tb_confirm || { rm -f "$tb_draft"; tb_say end; exit; }
        $tb_commit && tb_say ok && return
    fi
    rm -f "$tb_draft"
}

# Fails if the draft cannot be given the file's owner.
tb_copy_attributes() {
    cp -p --attributes-only "$tb_file" "$tb_draft" || cp -p "$tb_file" "$tb_draft" || return
    [ -O "$tb_file" ] || [ ! -O "$tb_draft" ]
}

tb_rename() {
    # A mount point, such as /etc/hosts, cannot be replaced.
    mv -f "$tb_draft" "$tb_file" 2>/dev/null || tb_overwrite
}

# For a file that a rename would give to another owner. The old content is put back on failure.
tb_overwrite() {
    cat "$tb_file" >"$tb_draft.old" && {
        cat "$tb_draft" >"$tb_file" || { rm -f "$tb_draft"; cat "$tb_draft.old" >"$tb_file"; false; }
    }
    set -- $?
    rm -f "$tb_draft" "$tb_draft.old"
    return "$1"
}

# FOLDER SIZE. Output is the cause of a failure.
tb_upload() {
    [ -d "$1" ] || mkdir -p "$1" || return
    { tb_receive "$2" | { tar -xof - -C "$1" || { cat >/dev/null; exit 1; }; cat >/dev/null; }; } 5>&1
    set -- $?
    tb_confirm || exit
    [ "$1" -ne 0 ] || tb_say ok
} 2>&1

# PATH LIMIT [OPTION]... Past the limit, the status is cut off with the archive.
tb_download() {
    [ -e "$1" ] || [ -L "$1" ] || { tb_absent "$1"; return; }
    if [ -d "$1" ]; then tb_folder=$1 tb_name=.; else tb_folder=${1%/*}/ tb_name=${1##*/}; fi
    tb_bytes=$2
    shift 2
    {
        tb_line=$(LC_ALL=C COPYFILE_DISABLE=1 tar -cf - -C "$tb_folder" "$@" -- "$tb_name" 2>&1 >&5)
        case $?$tb_line in
        0* | 1*"changed as we read it"*) tb_say ok ;;
        *) tb_line=${tb_line%%"$tb_newline"*} && tb_say error "${tb_line#tar: }" ;;
        esac
    } 5>&1 | head -c "$tb_bytes"
}
