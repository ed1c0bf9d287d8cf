# Copies the work tree aside or, if it $is_used, puts that copy back, ignored files included.
set -e
copy=/tmp/taskbay-tree
git --git-dir="$store" rev-parse refs/base
[ -n "$is_used" ] || exec cp -a "$workdir/." "$copy"
mkdir -p "$workdir"
find "$workdir/" -mindepth 1 -maxdepth 1 -exec rm -rf "$tmp" {} +
cp -a "$copy/." "$workdir"
