# shellcheck shell=bash
# What gpu.sh and gpu-engine.sh share.

# unpack NAME FOLDER: extracts offline/NAME.tar.xz.
unpack() {
  xz --decompress --stdout --threads 0 "offline/$1.tar.xz" | tar --extract --directory "$2"
}

# offline_openssl FOLDER: where the machine lacks OpenSSL's headers, lets CMake find those unpacked
# in FOLDER, together with the machine's own libraries.
offline_openssl() {
  [[ ! -e /usr/include/openssl/ssl.h && -d $1/openssl-headers ]] || return 0
  export OPENSSL_ROOT_DIR=$1/openssl-root
  mkdir -p "$OPENSSL_ROOT_DIR/lib"
  ln -sfn "$1/openssl-headers" "$OPENSSL_ROOT_DIR/include"
  local name
  for name in libssl libcrypto; do
    ln -sf "$(c++ -print-file-name=$name.so.3)" "$OPENSSL_ROOT_DIR/lib/$name.so"
  done
}

# Without a usable GPU its tests would skip, and all would seem well.
require_gpu() {
  python3 -c 'import kvferry, sys; sys.exit(0 if kvferry.gpu_count() else "no GPU is usable")'
}
