#!/usr/bin/env bash
# Runs a command beside a one-node Slurm, then stops it. Needs root, and Debian's slurm-wlm, munge and iproute2.
# The cluster lives in a network namespace of its own, which has nothing but loopback.
set -euo pipefail
if [ -z "${INSIDE_NAMESPACE:-}" ]; then
  INSIDE_NAMESPACE=1 exec unshare --net --uts "$0" "$@"
fi
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # Slurm resolves IPv4 names only if some address other than 127.0.0.1 exists
hostname localhost

state=$(mktemp -d)
chmod 755 "$state"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$state"' EXIT
export SLURM_CONF=$state/slurm.conf COSTMODEL_TEST_SLURM=1
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket=$state/munge.socket,cred_expire=5
StateSaveLocation=$state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=requeue_delay=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=3
NodeName=localhost NodeAddr=127.0.0.1 CPUs=$(env -u OMP_NUM_THREADS nproc)
PartitionName=main Nodes=localhost Default=YES PriorityTier=1
PartitionName=urgent Nodes=localhost PriorityTier=2
CONF
mungekey --create --keyfile "$state/munge.key"
munged --foreground --force --key-file "$state/munge.key" --socket "$state/munge.socket" \
  --pid-file "$state/munge.pid" --seed-file "$state/munge.seed" 2> "$state/munge.log" &
sleep 1
slurmctld -D > "$state/slurmctld.log" 2>&1 &
slurmd -D > "$state/slurmd.log" 2>&1 &
for _ in $(seq 30); do
  [ "$(sinfo --noheader --partition main --format %t 2>/dev/null)" = idle ] && { "$@"; exit; }
  sleep 1
done
cat "$state"/*.log >&2
exit 1
