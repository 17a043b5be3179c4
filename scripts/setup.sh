# Shared by scripts/demo and scripts/test, which set $root. POSIX sh.

# set_up [EXTRA,...]: make .venv and put Caspar in it, with what this machine's compiler and GPU call for.
# It prints to standard error only, and does nothing if nothing has changed.
set_up() {
    python=$root/.venv/bin/python
    extras=$(echo ${1:-} $(machine_extras) | tr ' ' ,)
    parts=$(echo caspar "$extras" | tr , ' ')
    "$python" -c 'import pip' 2>/dev/null || make_venv
    if ! installed $parts; then
        echo "Installing Caspar${extras:+ [$extras]} in $root/.venv"
        "$python" -m pip install --quiet --editable "$root${extras:+[$extras]}"
        for part in $parts; do cp "$root/pyproject.toml" "$root/.venv/installed-$part"; done
    fi
} >&2

installed() {
    for part; do cmp -s "$root/pyproject.toml" "$root/.venv/installed-$part" || return; done
}

machine_extras() {
    [ -n "${CC:-}" ] || command -v cc >/dev/null || command -v gcc >/dev/null || command -v clang >/dev/null || echo zig
    # CUDA 13 builds for no card before compute capability 7.5.
    oldest=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | sort -n | head -n 1)
    case $oldest:$(nvidia-smi 2>/dev/null) in
        [1-5].*) ;;
        *"CUDA Version: 12."* | 6.* | 7.[02]:*) echo cuda12 ;;
        *"CUDA"*"Version: 1"[3-9].*) echo cuda13 ;;
    esac
}

make_venv() {
    for base in ${PYTHON:+"$PYTHON"} python3 python python3.14 python3.13 python3.12 python3.11; do
        if "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            if "$base" -c 'import ensurepip' 2>/dev/null; then
                "$base" -m venv --clear "$root/.venv"
            else  # Debian ships ensurepip apart from Python
                "$base" -m venv --clear --without-pip "$root/.venv"
                "$base" -m pip --python "$python" install --quiet pip
            fi
            return
        fi
    done
    echo "Caspar needs Python 3.11 or later. Put one on PATH, or name it in PYTHON."
    exit 2
}
