#!/bin/sh
# The reference solution. `taskbay check` runs it, and it must earn 1.
seq 2 99 | factor | awk 'NF == 2 { print $2 }' >/app/primes.txt
