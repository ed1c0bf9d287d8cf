#!/bin/sh
# Writes the reward, from 0 to 1. What it prints is kept for `taskbay logs`, and no agent sees it.
if diff -b -B /tests/primes.txt /app/primes.txt; then
    echo 1 >/logs/verifier/reward.txt
else
    echo 0 >/logs/verifier/reward.txt
fi
