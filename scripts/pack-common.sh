# shellcheck shell=bash
# What the pack-*.sh scripts share. They source it in the repository's root, with $python
# set to the other machine's version, and fill $site, which is removed when they exit.

if [[ ! $python =~ ^3\.[0-9]+$ ]]; then
  echo "expected a Python such as 3.12, not '$python'" >&2
  exit 2
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
site=$work/site

python3 -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1

# pack FOLDER REQUIREMENT...
pack() {
  pip install --quiet --no-compile --no-deps --only-binary :all: --python-version "$python" \
    --target "$1" "${@:2}"
}

# Unpacks a Debian package into $work/deb.
fetch_deb() {
  (cd "$work" && apt-get download -qq "$1" && dpkg-deb --extract "$1"_*.deb deb)
}

pack_ucx() {
  pack "$site" "$(grep -om1 'libucx-cu13[^"]*' pyproject.toml)"
  rm -r "$site"/libucx/{bin,share} "$site"/libucx*.libs/libgomp*
  # Each library is there under three names, and is loaded as *.so.0.
  find "$site/libucx/lib" -type f \( ! -name '*.so.0' -o -name '*perftest*' \) -delete
}

# Only what NIXL's UCX back end needs on one host, from C and from Python.
pack_nixl() {
  pack "$work/nixl" "$(grep -om1 'nixl-cu13[^"]*' pyproject.toml)"
  (
    cd "$work/nixl"
    kept=(.nixl_cu13.mesonpy.libs/{libnixl_capi.so,plugins/libplugin_UCX.so} nixl_cu13/*.so
      nixl_cu13.libs/ucx/libuc{t_cuda,m_cuda,t_cma}.so*)
    cp --parents --target-directory "$site" "${kept[@]}" nixl_cu13/*.py
    ldd "${kept[@]}" | grep -o '=> /.*nixl_cu13.* ' | cut -c 4- | sed 's/ $//' |
      xargs -d '\n' realpath --relative-to . | sort -u | xargs cp --parents --target-directory "$site"
  )
}

# Many machines have OpenSSL 3 but not its headers. See offline_openssl in gpu-common.sh.
pack_openssl_headers() {
  fetch_deb libssl-dev
  mkdir -p "$site/openssl-headers"
  cp -r "$work"/deb/usr/include/{,*-linux-gnu/}openssl "$site/openssl-headers/"
}

# What building kvferry takes, and NIXL as an engine uses it.
pack_for_engine() {
  pack_ucx
  find "$site/libucx/lib" -name '*.so.0' -exec strip --strip-debug {} +
  pack_nixl
  pack "$site" "$(grep -om1 'nixl-cu13[^"]*' pyproject.toml | sed s/-cu13//)"
  rm -r "$site/nixl_ep" # An engine would import it, and its kernels are left out.
  pack_openssl_headers
  pack "$site" "$(grep -om1 'scikit-build-core[^"]*' pyproject.toml)" \
    "$(grep -om1 'nanobind[^"]*' pyproject.toml)"
}

# archive NAME: writes $site to offline/NAME.tar.xz.
archive() {
  tar --create --owner 0 --group 0 --sort name --sparse --directory "$site" . |
    xz --threads 0 --x86 --lzma2=preset=6,dict=32MiB >"$work/$1.tar.xz"
  mkdir -p offline
  mv "$work/$1.tar.xz" offline/
  du -h "offline/$1.tar.xz"
}
