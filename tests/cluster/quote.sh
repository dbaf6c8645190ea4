#!/bin/sh
# Stands in for Intel's demos: an enclave gets a quote, which is printed.
set -e
/checks sdk::anyone_gets_a_quote sdk::aesm_serves sdk::fast_entry_goes
echo "route ${SGX_AESM_ADDR-none} $(cd /dev && echo sgx_*)"
echo "quote $(base64 -w 0 /tmp/quote.bin)"
