#!/usr/bin/env bash
# Put the named programs in .tools/bin. Needs no root. With no installer, one on PATH will do.
set -euo pipefail

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"

has() { command -v "$1" >/dev/null; }

make_do_without() {
    has "$program" && return
    echo "Cannot install $program without $1. Put either one on PATH." >&2
    exit 1
}

from_conda_forge() {
    has micromamba || { make_do_without micromamba; return; }
    micromamba create --yes --quiet --prefix "$tools/$program" \
        --override-channels --channel conda-forge "$1"
    ln -sf "../$program/bin/$program" "$tools/bin/"
}

# Unpacked and not installed, which would start a Prometheus service.
from_apt() (
    has apt-get || { make_do_without apt-get; return; }
    mkdir -p "$tools/$program/lists/partial"
    cd "$tools/$program"
    private=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/lists")
    apt-get "${private[@]}" update
    # Newer releases give promtool a package of its own.
    apt-get "${private[@]}" download "$program" 2>/dev/null || apt-get "${private[@]}" download "$1"
    dpkg-deb --extract ./*.deb .
    rm -r lists ./*.deb
    ln -sf "../$program/usr/bin/$program" "$tools/bin/"
)

mkdir -p "$tools/bin"
for program in "$@"; do
    [[ -x "$tools/bin/$program" ]] && continue
    case "$program" in
        kustomize) from_conda_forge kustomize=5 ;;
        kubectl) from_conda_forge kubernetes-client=1.34 ;;
        kube-apiserver) from_conda_forge kubernetes-server=1.34 ;;
        etcd) from_conda_forge etcd ;;
        prometheus) if has micromamba; then from_conda_forge prometheus; else from_apt prometheus; fi ;;
        promtool) from_apt prometheus ;; # conda-forge's package has only the server.
        *) echo "$program is not a tool that the tests use." >&2 && exit 2 ;;
    esac
done
