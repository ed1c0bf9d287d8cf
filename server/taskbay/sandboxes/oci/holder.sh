# DEVICE LAYERS OPTIONS RUNTIME...
# Process 1 of the namespaces around a container, in its folder. The mounts exist only here, so they
# end with this process, as does every process of the sandbox.
set -e
read -r pid _ </proc/self/stat
echo "$pid" >holder.pid
mount -n -t proc proc /proc
[ -z "$1" ] || mount -n -t ext4 -o nobarrier,noinit_itable,no_prefetch_block_bitmaps "$1" disk
mkdir -m 755 disk/upper disk/work
mount -n -t overlay -o "lowerdir=$2,upperdir=disk/upper,workdir=disk/work,$3" overlay root
# The runtime mounts these on themselves, and would follow a link in one to the host's files.
while IFS= read -r path; do
    [ "$(realpath -m "root$path")" = "$(pwd -P)/root${path%/}" ] || { echo "$path is behind a link"; exit 1; }
    (umask 22 && mkdir -p "root$path")
done <writable
shift 3
"$@" 0<>control
echo taskbay-started
# It reaps no orphan, so any server can read from /proc how the container's own process 1 ended.
exec sleep 2147483647 </dev/null >/dev/null 2>&1
