# The part of ./dev that installs programs from the system's package manager, and fetches Kafka.

tools=$root/.tools
kafka=$root/.kafka
kafka_pom=$root/tests/infra/kafka/apache/pom.xml

# Asks the product, so that the two cannot disagree on what will do.
find_postgresql() {
  "$venv/bin/python" -P - >"$venv/.postgresql" <<'END'
import os, sys
from infra.postgres.cluster.errors import ClusterError
from infra.postgres.cluster.folder import account_for
from infra.postgres.cluster.programs import find_programs
try:
    print(find_programs(account_for(os.geteuid())))
except ClusterError as error:
    sys.exit(f"dev: {error}")
END
}

has_postgresql() {
  { [ -s "$venv/.postgresql" ] && [ -x "$(cat "$venv/.postgresql")/postgres" ]; } ||
    find_postgresql 2>/dev/null
}

# With Maven, unless that has nothing left to fetch.
has_java() {
  local major
  major=$(java -version 2>&1 | sed -n 's/.* version "\([0-9]*\).*/\1/p') || return
  [ "${major:-0}" -ge 17 ] && { kafka_is_current || has mvn; }
}

has_pgbouncer() { has pgbouncer || [ -x /usr/sbin/pgbouncer ]; }
has_chromium() { has chromium; }
has_promtool() { has promtool; }

missing() {
  local name
  for name in $1; do "has_$name" || printf '%s ' "$name"; done
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_get() { as_root env DEBIAN_FRONTEND=noninteractive apt-get -y -o DPkg::Lock::Timeout=120 "$@"; }

# Not `show`, which also answers for a name that some other package only mentions.
apt_offers() { [[ $(apt-cache madison "$1") == *Packages* ]]; }

# packages_of MANAGER NAMES
packages_of() {
  local name major
  for name in $2; do
    case $1:$name in
      apt:postgresql)
        major=$(apt-cache pkgnames postgresql- | sed -n 's/^postgresql-\([0-9]*\)$/\1/p' |
          sort -n | tail -n 1)
        [ "${major:-0}" -ge 15 ] ||
          fail 'apt offers no PostgreSQL 15 or later. See https://www.postgresql.org/download/linux/'
        echo "postgresql-$major"
        ;;
      apt:java)
        # Debian 13 has only later releases, on which Kafka runs as well.
        if apt_offers openjdk-17-jre-headless; then major=openjdk-17; else major=default; fi
        printf '%s\n' "$major-jre-headless" maven
        ;;
      apt:pgbouncer) echo pgbouncer ;;
      # Ubuntu has it only as a snap.
      apt:chromium) if apt_offers chromium; then echo chromium; fi ;;
      brew:postgresql) echo postgresql@17 ;;
      dnf:postgresql) echo 'postgresql-server >= 15' ;;
      apk:postgresql) echo postgresql ;;
      brew:java | dnf:java) echo maven ;;
      apk:java) printf '%s\n' openjdk17-jre-headless maven ;;
    esac
  done
}

# with_packages MANAGER NAMES COMMAND...: runs the command with their packages, if there are any.
with_packages() {
  local packages IFS=$' \n'
  packages=$(packages_of "$1" "$2") || return
  shift 2
  IFS=$'\n'
  [ -z "$packages" ] || "$@" $packages
}

# Left alone, the packages would make a system cluster and start services. A policy of the
# machine's own stands.
apt_install() {
  local status=0 policy=/usr/sbin/policy-rc.d ours=false
  local no_cluster=/etc/postgresql-common/createcluster.d/counterfoil.conf
  if [[ $* == *postgresql* ]]; then
    as_root mkdir -p "${no_cluster%/*}" || return
    echo 'create_main_cluster = false' | as_root tee "$no_cluster" || return
  fi
  if [ ! -e "$policy" ]; then
    printf '#!/bin/sh\nexit 101\n' | as_root tee "$policy" || return
    as_root chmod +x "$policy"
    ours=true
  fi
  apt_get install --no-install-recommends "$@" || status=$?
  as_root rm -f "$no_cluster"
  if $ours; then as_root rm "$policy"; fi
  return "$status"
}

# Installing Debian 12's package would add a Prometheus server. Later releases have it apart.
unpack_promtool() (
  package=prometheus
  if apt_offers promtool; then package=promtool; fi
  scratch=$(mktemp -d "$tools/promtool.XXXXXX") || exit
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" && apt-get download "$package" && dpkg -x ./*.deb . &&
    mkdir -p "$tools/bin" && mv usr/bin/promtool "$tools/bin/"
)

# install_with_apt NEEDED OPTIONAL
install_with_apt() {
  local status=0
  # One unreachable source fails the update, though the others may have what we need.
  apt_get update || true
  if [[ $2 == *promtool* ]]; then unpack_promtool & fi
  with_packages apt "$1 $2" apt_install || status=$?
  if [ "$status" != 0 ] && [ -n "$1" ] && [ -n "$2" ]; then
    with_packages apt "$1" apt_install || true
  fi
  if [[ $1 == *pgbouncer* ]] && has systemctl; then
    as_root systemctl disable --now pgbouncer || true
  fi
  wait
  return "$status"
}

# What tests can do without is worth no password, and one try unless the run insists on it.
should_try_optional() {
  has apt-get || return
  [ -n "${COUNTERFOIL_TEST_BROWSER:-}${COUNTERFOIL_TEST_PROMTOOL:-}" ] ||
    { [ ! -e "$tools/tried" ] && { [ "$(id -u)" = 0 ] || sudo -n true 2>/dev/null; }; }
}

# set_up_programs NEEDED [OPTIONAL]: installs, all at once, those of the names that are missing.
set_up_programs() {
  local needed optional='' title
  needed=$(missing "$1")
  if [ -n "${2:-}" ] && should_try_optional; then
    optional=$(missing "$2")
    mkdir -p "$tools"
  fi
  [ -n "$needed$optional" ] || return 0
  title="Installing $needed$optional"
  title=${title% }
  # `as_root true` lets sudo ask for its password before the dots begin.
  if [ "$(uname)" = Darwin ] && has brew; then
    step "$title" with_packages brew "$needed" brew install
    [[ $needed != *java* ]] || PATH=$(brew --prefix openjdk)/bin:$PATH
  elif has apt-get && as_root true; then
    step "$title" install_with_apt "$needed" "$optional" || true
  elif has dnf && as_root true; then
    step "$title" with_packages dnf "$needed" as_root dnf install -y
  elif has apk && as_root true; then
    step "$title" with_packages apk "$needed" as_root apk add
  fi
  [ -z "$optional" ] || touch "$tools/tried"
  case $(missing "$needed") in
    postgresql*) find_postgresql ;;
    pgbouncer*) fail 'Install PgBouncer, or unset COUNTERFOIL_TEST_PGBOUNCER.' ;;
    java*) fail 'Apache Kafka needs Java 17 or later, and Maven to fetch it.' ;;
  esac
}

kafka_is_current() { cmp -s "$kafka_pom" "$kafka/pom.xml"; }

# The copy of the list is made last, so an interrupted fetch is started again.
fetch_kafka() {
  if kafka_is_current; then return; fi
  # It ends too soon for the optimizing compiler to pay.
  rm -rf "$kafka" &&
    MAVEN_OPTS="-XX:TieredStopAtLevel=1 ${MAVEN_OPTS:-}" \
      mvn --batch-mode --quiet --strict-checksums --file "$kafka_pom" \
      -DoutputDirectory="$kafka/jars" \
      org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies &&
    cp "$kafka_pom" "$kafka/pom.xml"
}
