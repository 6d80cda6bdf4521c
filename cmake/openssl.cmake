find_package(OpenSSL 3 COMPONENTS Crypto SSL)
if(NOT OpenSSL_FOUND)
  message(FATAL_ERROR
    "OpenSSL 3 and its headers were not found. Install libssl-dev (Debian, Ubuntu) or openssl-devel "
    "(Fedora, RHEL), or set OPENSSL_ROOT_DIR.")
endif()
