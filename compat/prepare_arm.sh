#!/usr/bin/env bash
# Makes an emulated aarch64 Python with torch and pytest, on Debian 12. Arguments: the folder, torch's version.
set -euo pipefail
mkdir -p "$1"/apt/{lists,archives}/partial "$1"/bin
folder=$(realpath "$1")

# Debian's arm64 packages are unpacked here, and the system's own package lists stay as they are.
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State="$folder/apt" -o Dir::State::status=/dev/null -o Dir::Cache="$folder/apt")
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3.11 libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg --extract "$package" "$folder/root"; done
python3 -m compileall -q "$folder/root/usr/lib/python3.11"

python3 -m pip install --quiet --upgrade --target "$folder/packages" --python-version 3.11 --only-binary :all: \
  $(printf -- '--platform manylinux_2_%s_aarch64 ' {17..28}) --platform manylinux2014_aarch64 \
  --constraint constraints.txt "torch==$2" numpy pytest pytest-xdist

# qemu looks here first. torch crashes on the host's description of its CPUs, so this one says Neoverse N1. The features
# come from qemu's own model.
registers=$folder/root/sys/devices/system/cpu/cpu0/regs/identification
mkdir -p "$folder/root/proc" "$registers"
echo 0x00000000413fd0c1 > "$registers/midr_el1"
printf 'processor\t: %s\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x3\nCPU part\t: 0xd0c\nCPU revision\t: 1\n\n' \
  $(seq 0 $(($(nproc --all) - 1))) > "$folder/root/proc/cpuinfo"

# Child processes start through this file too, since it gives itself as the interpreter's name.
cat > "$folder/bin/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$folder/packages"
exec qemu-aarch64 -L "$folder/root" -0 "$folder/bin/python" "$folder/root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/bin/python"
