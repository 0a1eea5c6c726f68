#!/bin/sh
# Each shim is a link to this file, with its code beside it, because scratch space may be mounted noexec.
. "$0.sh"
