#!/bin/sh
# The gate with nothing but curl: check.sh MODEL BASELINE DATASET, with FLATNESS_SERVER and FLATNESS_TOKEN set.
# Exit status: 0 passed, 1 regressed, 2 error, 3 undecided.
set -u

call() {
  path=$1
  shift
  answer=$(curl --silent --show-error --fail-with-body --retry 10 --retry-connrefused \
    --header "Authorization: Bearer $FLATNESS_TOKEN" "$@" "$FLATNESS_SERVER/v1/$path") || { echo "$answer" >&2; exit 2; }
}
first() { printf '%s' "$answer" | grep -o "\"$1\":\"[^\"]*" | head -n 1 | cut -d '"' -f 4; }

call checkpoints --form "file=@$1"
call checks --header "Idempotency-Key: $$-$(date +%s)" \
  --data "{\"checkpoint\": \"$(first id)\", \"baseline\": \"$2\", \"dataset\": \"$3\"}"
check=$(first id)
while [ "$(first status)" = queued ] || [ "$(first status)" = running ]; do call "checks/$check?wait=30"; done
call "checks/$check/report.md"
printf '%s\n' "$answer"
case $answer in
  "## flatness: passed"*) exit 0 ;;
  "## flatness: regressed"*) exit 1 ;;
  "## flatness: undecided"*) exit 3 ;;
  *) exit 2 ;;
esac
