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
# As a string of JSON, and of curl's forms.
quoted() { printf '"%s"' "$(printf '%s' "$1" | tr '[:cntrl:]' ' ' | sed 's/["\\]/\\&/g')"; }

call checkpoints --form "file=@$(quoted "$1")"
call checks --header "Idempotency-Key: $$-$(date +%s)" --data "{\"checkpoint\": \"$(first id)\",
  \"checkpoint_name\": $(quoted "${1##*/}"), \"baseline\": $(quoted "$2"), \"dataset\": $(quoted "$3")}"
check=$(first id)
echo "Follow it at $(first url)" >&2
while [ "$(first status)" = queued ] || [ "$(first status)" = running ]; do call "checks/$check?wait=30"; done
call "checks/$check/report.md"
printf '%s\n' "$answer"
case $answer in
  "## flatness: passed"*) exit 0 ;;
  "## flatness: regressed"*) exit 1 ;;
  "## flatness: undecided"*) exit 3 ;;
  *) exit 2 ;;
esac
