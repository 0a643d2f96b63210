#!/usr/bin/env bash
# Runs pytest in an Arm Python under qemu-user. Needs Debian with the package qemu-user, and changes nothing outside build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD/build/arm

if [ ! "$root/ready" -nt pyproject.toml ]; then
  rm -rf "$root"
  mkdir -p "$root"/apt/{lists,archives}/partial
  touch "$root/apt/status"
  apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
  for package in "$root"/apt/archives/*.deb; do dpkg-deb -x "$package" "$root"; done
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

  version=$(readlink "$root/usr/bin/python3")
  "${PYTHON:-python3}" -m pip install -q --target "$root/packages" --python-version "${version#python}" --only-binary :all: \
    --platform=manylinux{2014,_2_{17..36}}_aarch64 . pytest ml-dtypes safetensors
  touch "$root/ready"
fi

PYTHONPATH=src:$root/packages exec qemu-aarch64 -L "$root" -cpu neoverse-n1 "$root/usr/bin/python3" -m pytest "$@"
