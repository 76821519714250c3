#!/usr/bin/env bash
# Installs the package and takes the service through its life. Run it as root on a DISPOSABLE
# systemd machine that has curl and jq: it adds users and leaves state behind.
#
#   tests/systemd.sh [PACKAGE.deb [OLDER.deb]]
#
# PACKAGE defaults to the one here or in target/debian. With OLDER, the package of an earlier release,
# it ends with an upgrade from that.
set -euo pipefail
shopt -s nullglob

packages=("$@" hotpool_*.deb target/debian/hotpool_*.deb)
package=$(realpath "${packages[0]:?no package: run cargo deb first}")
older=${2:+$(realpath --canonicalize-existing "$2")}
if [[ -e /etc/hotpool || -e /var/lib/hotpool ]]; then
  echo "hotpool has been installed here before; use a disposable machine" >&2
  exit 2
fi

file=/etc/hotpool/pool.toml
work=$(mktemp -d)
chmod 1777 "$work"
cd "$work"

step() { echo "== $*"; }
fail() {
  echo "FAILED: $*"
  journalctl --no-pager --lines 40 --identifier hotpool --identifier systemd
  exit 1
}
trap 'fail "line $LINENO: $BASH_COMMAND"' ERR
trap 'touch "$work/enough"' EXIT

is() { [[ $1 == "$2" ]] || fail "expected '$2', got '$1'"; }
refused() { if "$@" >refusal 2>&1; then fail "not refused: $*"; fi; }
eventually() {
  local deadline=$((SECONDS + 120))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "never true: $*"
    sleep 0.2
  done
}
api() { curl --silent --show-error --max-time 120 --unix-socket /run/hotpool.sock "http://localhost$1" "${@:2}"; }
holds() { api "$1" | jq --exit-status "$2" >/dev/null; }
submit() { api "/v1/pools/$1/tasks" --fail --data-binary "$2" | jq --raw-output .id; }
succeeds() { holds "/v1/tasks/$1?wait=100s" '.state == "succeeded"'; }
unit() { systemctl show --value --property "$1" hotpool.service; }
# shellcheck disable=SC2053 # the second argument is a pattern
shows() { [[ $(unit "$1") == $2 ]]; }
logged() { [[ $(journalctl --unit hotpool --output cat) == *"$1"* ]]; }
as() { runuser --user "$1" -- "${@:2}"; }

# Writes the file, with $1 workers in `gated`. Its tasks run until a file named as the payload exists.
configure() {
  cat <<TOML
[pools.gated]
workers = $1
command = ["sh", "-c", 'echo \$\$ >> "\$0.started"; until [ -e "\$0" ]; do sleep 0.2; done', "{payload}"]
dir = "$work"

[pools.shell]
workers = 2
queue = 100000
command = ["sh"]
TOML
}

# Submits without pause until `stop_load`, which checks that no connection was refused or cut and
# that every acknowledged task succeeded. A daemon that is stopping may answer 503.
start_load() {
  rm -f enough
  while [[ ! -e enough ]]; do
    api /v1/pools/shell/tasks --data-binary true || echo '{"broken":true}'
  done >answers &
  load=$!
  eventually test -s answers
}
stop_load() {
  local size
  size=$(stat --format %s answers)
  eventually bash -c "((\$(stat --format %s answers) > $size))"
  touch enough
  wait "$load"
  is "$(jq --compact-output 'select(.id == null and .status != 503)' answers)" ""
  jq --slurp '{ids: map(.id // empty)}' answers | api /v1/outcomes --json @- >outcomes
  is "$(jq --slurp --compact-output 'map(.task.state) | unique' outcomes)" '["succeeded"]'
  echo "   $(wc -l <outcomes) accepted, $(jq --slurp 'map(select(.id == null)) | length' answers) told 503"
}

step "install, and submit with no flags"
dpkg --install "$package" >/dev/null
is "$(systemd-analyze verify hotpool.service hotpool.socket 2>&1)" ""
is "$(systemctl is-enabled hotpool.service hotpool.socket | xargs)" "enabled enabled"
shows ActiveState active
shipped=$(api /v1/status | jq --raw-output '[.pools[].name][0]')
[[ -n $(hotpool submit "$shipped" /etc/passwd --wait) ]]

step "only root and the group get in"
useradd --create-home --groups hotpool member
useradd stranger
as member hotpool status >/dev/null
refused as stranger hotpool status
refused as member ls /var/lib/hotpool

step "edit live"
configure 1 >"$file"
eventually holds /v1/pools/gated '.workers == 1'
hotpool set gated.workers 2
holds /v1/pools/gated '.workers == 2'
eventually shows StatusText '*gated: 0/2 running*'

step "tasks run unprivileged, inherit nothing, and can do ordinary things"
is "$(hotpool submit shell 'id -un; mktemp >/dev/null; env | grep -cE "^(NOTIFY|LISTEN|WATCHDOG)_"; ls /proc/self/fd' --wait | xargs)" "hotpool 0 0 1 2 3"

step "SIGHUP"
pid=$(unit MainPID)
ln "$file" /etc/hotpool.link # an edit through another folder's link is hidden from the watcher
configure 3 >/etc/hotpool.link
rm /etc/hotpool.link
kill -HUP "$pid"
eventually holds /v1/pools/gated '.workers == 3'

step "reload a good file, then a bad one"
configure 4 >"$file"
systemctl reload hotpool
holds /v1/pools/gated '.workers == 4'
configure -1 >"$file"
refused systemctl reload hotpool
eventually logged "pool.toml:2"
eventually shows StatusText '*REFUSED*'
shows ActiveState active
holds /v1/pools/gated '.workers == 4'
configure 1 >"$file"
systemctl reload hotpool
is "$(unit MainPID)" "$pid"

step "restart under load"
start_load
for _ in 1 2 3; do systemctl restart hotpool; done
stop_load

step "a stop outlasts TimeoutStopSec to let a running task finish"
mkdir -p /run/systemd/system/hotpool.service.d
printf '[Service]\nTimeoutStopSec=3s\nWatchdogSec=10s\n' >/run/systemd/system/hotpool.service.d/short.conf
systemctl daemon-reload
slow=$(submit gated slow)
eventually test -s slow.started
systemctl stop --no-block hotpool
eventually shows ActiveState deactivating
sleep 5 # the time that is being tested
shows ActiveState deactivating
touch slow
eventually shows ActiveState inactive
is "$(unit Result)" success

step "a connection starts the service"
succeeds "$slow"
is "$(wc -l <slow.started)" 1

step "the watchdog spares a healthy daemon and replaces a frozen one"
pid=$(unit MainPID)
sleep 12 # longer than WatchdogSec
is "$(unit MainPID)" "$pid"
kill -STOP "$pid"
eventually shows NRestarts 1
eventually shows ActiveState active
rm -r /run/systemd/system/hotpool.service.d
systemctl daemon-reload

step "kill -9"
running=$(submit gated crash)
waiting=$(submit gated after)
eventually test -s crash.started
kill -KILL "$(unit MainPID)"
eventually awk 'END { exit NR != 2 }' crash.started
refused kill -0 "$(head -1 crash.started)"
touch crash after
succeeds "$running"
succeeds "$waiting"

step "a task that is killed for memory fails alone"
pid=$(unit MainPID)
systemctl set-property --runtime hotpool MemoryMax=200M MemorySwapMax=0
refused hotpool submit shell 'exec tail /dev/zero' --wait
grep -q SIGKILL refusal
is "$(unit MainPID)" "$pid"

step "running out of processes holds a pool and fails nothing"
sleep 11 # long enough for idle threads to expire, if they did
systemctl set-property --runtime hotpool TasksMax=1
starved=$(submit shell true)
eventually holds /v1/pools/shell '.hold.reason | contains("out of processes")'
hotpool reload
systemctl set-property --runtime hotpool TasksMax=1000
succeeds "$starved"

step "upgrade with a backlog, under load"
hotpool set gated.workers 0
backlog=$(for _ in {1..5}; do submit gated after; done)
dpkg-deb --raw-extract "$package" newer
sed -i '/^Version:/s/$/+1/' newer/DEBIAN/control
dpkg-deb -Znone --build newer newer.deb
start_load
dpkg --install newer.deb >/dev/null
stop_load
[[ $(unit MainPID) != "$pid" ]]
holds /v1/pools/gated '.workers == 0 and .queued == 5'
hotpool set gated.workers 2
for id in $backlog; do succeeds "$id"; done

step "as a user service"
uid=$(id -u member)
own=/home/member/.config/hotpool/pool.toml
mine() { as member env "XDG_RUNTIME_DIR=/run/user/$uid" "$@"; }
mine mkdir -p "${own%/*}"
printf '[pools.mine]\nworkers = 1\ncommand = ["id", "-un"]\n' | mine tee "$own" >/dev/null
# Minimal systems lack the PAM module that would tell the user's manager this.
mkdir -p "/run/systemd/system/user@$uid.service.d"
printf '[Service]\nEnvironment=XDG_RUNTIME_DIR=/run/user/%s\n' "$uid" >"/run/systemd/system/user@$uid.service.d/dir.conf"
systemctl daemon-reload
systemctl start "user@$uid"
mine systemctl --user start hotpool
is "$(mine hotpool submit mine x --wait)" member
mine systemctl --user reload hotpool
echo nonsense >>"$own"
refused mine systemctl --user reload hotpool
mine systemctl --user stop hotpool.socket

step "purge"
systemctl status --no-pager --lines 8 hotpool
made=(/usr/share/{man/man1/hotpool{,-submit}.1,bash-completion/completions/hotpool})
for path in "${made[@]}"; do [[ -s $path ]] || fail "not installed: $path"; done
dpkg --purge hotpool >/dev/null
for path in "${made[@]}"; do [[ ! -e $path ]] || fail "left behind: $path"; done
[[ ! -e /run/hotpool.sock && ! -e $file && -d /var/lib/hotpool ]]
shows ActiveState inactive

if [[ $older ]]; then
  step "install the earlier release, and give it outcomes and a backlog"
  rm -r /var/lib/hotpool
  dpkg --install "$older" >/dev/null
  shows ActiveState active
  old_version=$(api /v1/status | jq --raw-output .version)
  configure 2 >"$file"
  hotpool reload >/dev/null
  keyed() { api /v1/pools/shell/tasks --fail --header 'Idempotency-Key: once' --data-binary 'echo kept' | jq --raw-output .id; }
  finished=$(keyed)
  succeeds "$finished"
  failed=$(submit shell 'exit 3')
  holds "/v1/tasks/$failed?wait=100s" '.state == "failed"'
  delayed=$(api '/v1/pools/shell/tasks?delay=1d' --fail --data-binary true | jq --raw-output .id)
  names=(old-running-{1,2} old-waiting-{1..100})
  backlog=$(for name in "${names[@]}"; do submit gated "$name"; done)
  eventually test -s old-running-1.started -a -s old-running-2.started
  holds /v1/pools/gated '.running == 2 and .queued == 100'

  step "upgrade from $old_version under load, while its tasks run"
  start_load
  dpkg --install --force-confold "$package" >/dev/null &
  installing=$!
  eventually shows ActiveState deactivating
  touch old-running-{1,2}
  wait "$installing"
  stop_load
  is "$(systemctl is-active hotpool.service hotpool.socket | xargs)" "active active"
  is "$(unit NRestarts)" 0
  version=$(api /v1/status | jq --raw-output .version)
  is "hotpool $version" "$(hotpool --version)"
  [[ $version != "$old_version" ]] || fail "both packages are of version $version"

  step "the backlog keeps its order, each task runs once, and what had ended is kept"
  eventually test -s old-waiting-1.started -a -s old-waiting-2.started
  holds /v1/pools/gated '.running == 2 and .queued == 98'
  # Each task that ends must let in the very next one.
  for n in {1..98}; do
    touch "old-waiting-$n"
    eventually test -s "old-waiting-$((n + 2)).started"
  done
  touch "${names[@]}"
  for id in $backlog; do succeeds "$id"; done
  for name in "${names[@]}"; do is "$name $(wc -l <"$name.started")" "$name 1"; done
  is "$(api "/v1/tasks/$finished/output")" kept
  is "$(keyed)" "$finished"
  holds "/v1/tasks/$failed" '.state == "failed"'
  holds "/v1/tasks/$delayed" '.state == "scheduled"'
  dpkg --purge hotpool >/dev/null
fi
echo "all passed"
