# PATH... Prints a word for each: link, folder, empty, file or other.
for path; do
    if [ -L "$path" ]; then echo kind:link
    elif [ -f "$path" ]; then echo kind:file
    elif [ ! -d "$path" ]; then echo kind:other
    elif [ -n "$(ls -A "$path" 2>/dev/null)" ]; then echo kind:folder
    else echo kind:empty
    fi
done
