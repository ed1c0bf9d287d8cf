# FOLDER... Empties each, and makes it a folder if it was anything else.
# It looks before it calls `rm`, as each program takes a millisecond.
for folder; do
    if [ -d "$folder" ] && [ ! -L "$folder" ]; then
        for entry in "$folder"/* "$folder"/.[!.]* "$folder"/..?*; do
            # In a folder that cannot be searched, every entry seems to be missing.
            [ -e "$entry" ] || [ -L "$entry" ] || [ ! -x "$folder" ] || continue
            rm -rf "$folder"/* "$folder"/.[!.]* "$folder"/..?* || exit
            break
        done
    else
        if [ -e "$folder" ] || [ -L "$folder" ]; then rm -f "$folder" || exit; fi
        mkdir -p "$folder" || exit
    fi
    case $folder in /tests | /solution) chown 0:0 "$folder" && chmod 755 "$folder" ;; *) chmod 777 "$folder" ;; esac
done
