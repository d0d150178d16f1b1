# Shared by the other scripts, which source it.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Installs those of the named Debian packages that are missing. Elsewhere, install them yourself.
need_packages() {
  command -v apt-get >/dev/null || return 0
  dpkg -s "$@" >/dev/null 2>&1 && return 0
  echo "Installing with apt-get: $*"
  local sudo=sudo
  [ "$(id -u)" != 0 ] || sudo=
  $sudo apt-get update -qq
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}

# Makes .venv with the build tools in it, and activates it.
enter_venv() {
  if ! command -v c++ >/dev/null || ! python3 -c 'import ensurepip' 2>/dev/null; then
    need_packages g++ python3-dev python3-venv
  fi
  [ -x .venv/bin/pip ] || python3 -m venv .venv
  source .venv/bin/activate
  python3 -m pip install -q cmake nanobind ninja scikit-build-core
}

# Makes an environment in the given folder, for libraries whose pins conflict with the other tests'.
# It sees the current one's packages behind its own, and so shares PyTorch and ragtile. Sets
# `python`, `own` to the folder of its packages, and `same_torch` to a requirement.
layer_venv() {
  [ -n "${VIRTUAL_ENV:-}" ] || enter_venv
  echo "Installing packages in $1."
  python3 -m venv --without-pip "$1"
  python=$PWD/$1/bin/python3
  own=$("$python" -c 'import site; print(site.getsitepackages()[0])')
  python3 -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
    >"$own/shared.pth"
  same_torch=$(python3 -c 'from importlib.metadata import version; print("torch==" + version("torch"))')
}

layer_install() { "$python" -m pip install -q --no-compile --no-warn-conflicts "$@"; }

# pip install, building in the given folder so that a second time compiles only what changed.
pip_install() {
  echo "Building and installing ragtile. The first time takes some minutes."
  python3 -m pip install -q --no-build-isolation --config-settings=build-dir="$1" "${@:2}"
}
