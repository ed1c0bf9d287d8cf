# Makes one patch of the staged entries in $tmp/entries. It is applied, or saved as $deliver_to if that is set.
git read-tree refs/base
git update-index -z --index-info <"$tmp/entries"
staged_patch >"$tmp/chosen.diff"
if [ -n "$deliver_to" ]; then
    # The script that applies it would fail on an empty patch.
    [ -s "$tmp/chosen.diff" ] || printf 'diff --git a/.unchanged b/.unchanged\nnew file mode 100644\n' >"$tmp/chosen.diff"
    cp "$tmp/chosen.diff" "$deliver_to"
elif [ -s "$tmp/chosen.diff" ]; then
    git apply --whitespace=nowarn "$tmp/chosen.diff"
fi
rm -r "$tmp"
