# LONG SHORT BYTES SIZES: Prints PLACE:TEXT for each text of the files LONG and SHORT that the user can read.
# Those of SHORT count only as words, in files under BYTES. A place is a path, or REPOSITORY//BLOB.
need find grep sort
long=$1 short=$2 bytes=$3 sizes=$4

# Most of a big image is in large compiled files.
walk -type f -size -32768 \( -size -512 -o ! \( -name '*.so' -o -name '*.so.*' -o -name '*.a' -o -name '*.pyc' \) \) \
    ! -name '.taskbay-*' -exec grep -aoHF -f "$long" {} + | sort -u
if [ -s "$short" ]; then
    walk -type f -size "-${bytes}c" ! -name '.taskbay-*' -exec grep -aoHwF -f "$short" {} + | sort -u
fi

command -v git >/dev/null || exit 0
walk -type d -name objects -print -prune | while IFS= read -r objects; do
    repository=${objects%/objects}
    [ -f "$repository/HEAD" ] || continue
    need awk
    # In a long history, only the blobs of about a secret's size.
    git --git-dir="$repository" cat-file --batch-all-objects --batch-check |
        awk -v sizes="$sizes" '
            BEGIN { count = split(sizes, size, " ") }
            $2 == "blob" && $3 < 16777216 { blob[$1] = $3; total += $3 }
            END {
                for (id in blob) {
                    wanted = total < 100000000
                    for (n = 1; n <= count && !wanted; n++)
                        wanted = blob[id] >= 0.9 * size[n] && blob[id] <= 1.1 * size[n] + 512
                    if (wanted) print id
                }
            }' |
        git --git-dir="$repository" cat-file --batch='taskbay-blob %(objectname)' |
        grep -aF -e 'taskbay-blob ' -f "$long" -f "$short" | tr '\000' ' ' |
        repository=$repository long=$long short=$short awk '
            BEGIN {
                while ((getline text <ENVIRON["long"]) > 0) texts[text]
                while ((getline text <ENVIRON["short"]) > 0) texts[text]
            }
            /^taskbay-blob / { id = $2; next }
            { for (text in texts) if (index($0, text) && !seen[id, text]++) print ENVIRON["repository"] "//" id ":" text }'
done
