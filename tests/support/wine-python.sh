#!/usr/bin/env bash
# Usage: wine-python.sh CACHE TORCH_FOLDER CHECKOUT [ARGUMENTS OF PYTHON]
# Called by the launchers that build_windows.py writes.
cache=$1
export WINDOWS_TORCH=Z:$2
export PYTHONPATH="Z:$3;$WINDOWS_TORCH;Z:${0%/*}/wine_startup${PYTHONPATH:+;${PYTHONPATH//:\//;/}}"
shift 3

export WINEPREFIX=$cache/wine WINEDEBUG=${WINEDEBUG:--all} WINEPATH=Z:$cache/python/Library/bin
# No Mono or Gecko download, menu entries or crash dialog.
export WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe='
# Every stat would ask this driver for the disk's serial number, which nearly doubles an import.
WINEDLLOVERRIDES+=';mountmgr.sys='
# Microsoft's C and C++ runtimes: with Wine's, numpy aborts and Gloo deadlocks.
WINEDLLOVERRIDES+=';ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait=n,b'
# Intel OpenMP otherwise aborts on a NUMA call that Wine lacks.
export KMP_AFFINITY=disabled
# Wine is slow enough without compiling every module at every start.
unset PYTHONDONTWRITEBYTECODE

# Start Wine's services apart, or they would hold the first caller's pipes open.
# The lock keeps a second caller from starting them too, before the first is done.
flock --close "$cache/services.lock" \
    sh -c 'wineserver -p5 && wine winecfg -v win10' </dev/null &>/dev/null

# Python under Wine cannot start with a regular file as a standard stream.
if [[ -f /dev/stdin ]]; then exec < <(exec cat); fi
if [[ -f /dev/stdout ]]; then exec > >(exec cat); fi
if [[ -f /dev/stderr ]]; then exec 2> >(exec cat >&2); fi
# WINE_PYTHON may name the python.exe of a virtual environment.
exec wine "${WINE_PYTHON:-$cache/python/python.exe}" "$@"
