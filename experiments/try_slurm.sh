#!/usr/bin/env bash
# Starts a one-node SLURM on loopback and checks that a sweep survives a pre-emption and a time limit on it.
# Needs root, and Debian's slurm-wlm and munge. Takes about four minutes, and stops all that it starts.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
chmod 755 "$work"
cd "$work"
export SLURM_CONF=$work/slurm.conf
stop() {
  scancel --me && timeout 60 bash -c 'while squeue --noheader | grep -q .; do sleep 1; done' || true
  kill $(jobs -p) 2> /dev/null
}
trap stop EXIT

node=$(hostname -s)
cat > "$SLURM_CONF" <<CONF
ClusterName=trial
SlurmctldHost=$node(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
NodeName=$node NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
CONF
mkdir state spool
mungekey --create --keyfile "$work/munge.key"
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
  --pid-file "$work/munge.pid" --seed-file "$work/munge.seed" &> munged.log &
sleep 1
slurmctld -D &> slurmctld.log &
slurmd -D &> slurmd.log &
timeout 60 bash -c 'until sinfo --noheader | grep -q idle; do sleep 1; done'

export PYTHONPATH=$root/tests
sweep=(python "$root/experiments/sweep.py" --variants be_td3 --env-ids toy_envs:Toy-v0 --seeds 1 2)
flags=(--env-kwargs '{"kind": "Slow"}' --total-timesteps 1000 --learning-starts 100 --hidden-size 16)
TOY_DELAY=0.1 "${sweep[@]}" --out slurm --on-slurm --slurm.minutes 2 -- "${flags[@]}" --eval-frequency 0 &
following=$!
timeout 60 bash -c 'until [ "$(ls slurm/*/metrics.jsonl 2>/dev/null | wc -l)" = 2 ]; do sleep 1; done'
sleep 3
srun --partition high --cpus-per-task 2 true  # pre-empts both runs
wait $following

"${sweep[@]}" --out local -- "${flags[@]}" --eval-frequency 0
for seed in 1 2; do
  run=toy_envs-Toy-v0__be_td3__$seed
  stops=$(grep -c 'Saved at step' "slurm/logs/$run.log")
  [ "$stops" -ge 2 ]
  cmp "slurm/$run/agent.pt" "local/$run/agent.pt"
  echo "seed $seed: stopped $stops times, and ended with the weights of an uninterrupted run"
done
