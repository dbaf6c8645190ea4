# shellcheck shell=bash
# Makes small OCI images with umoci, with no root and no container engine.

# add_program TREE FILE PATH: copies a program of this machine, and the libraries that it needs.
add_program() {
    local library
    install -D "$2" "$1/$3"
    for library in $(ldd "$2" 2>/dev/null | grep -o '[[:space:]]/[^ ]*'); do
        install -D "$library" "$1/$library"
    done
}

# new_image LAYOUT:TAG TREE [OPTION OF umoci config]...: the tree is its one layer, and is root's.
new_image() {
    [[ -d ${1%%:*} ]] || umoci init --layout "${1%%:*}"
    umoci new --image "$1"
    chmod -R u+w,a+rX "$2"
    tar -C "$2" --owner=0 --group=0 --numeric-owner --sort=name -cf "$2.tar" .
    umoci raw add-layer --image "$1" "$2.tar"
    rm "$2.tar"
    umoci config --image "$1" --os linux --architecture amd64 "${@:3}"
}
