# FOLDER... Empties each, and makes it a folder if it was anything else.
for folder; do
    if [ -d "$folder" ] && [ ! -L "$folder" ]; then
        rm -rf "$folder"/* "$folder"/.[!.]* "$folder"/..?* || exit
    else
        rm -f "$folder" && mkdir -p "$folder" || exit
    fi
    case $folder in /tests | /solution) chown 0:0 "$folder" && chmod 755 "$folder" ;; *) chmod 777 "$folder" ;; esac
done
