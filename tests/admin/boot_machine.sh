#!/bin/sh
# Runs as pid 1 of new namespaces, in the machine's directory. $1 is the read-only root tree.
set -eu
mkdir upper work root docker
mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work" overlay root
cd root
mkdir -p var/lib/docker
mount --bind ../docker var/lib/docker # Docker's own overlays cannot lie on an overlay

# Only the kernel settings of this network namespace are writable.
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
mount -t sysfs -o ro sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup

mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx

# Start none of the packages' services and timers, and none that configures the kernel.
rm -r etc/systemd/system/*.wants
for unit in binfmt modules-load pstore random-seed sysctl; do
  ln -s /dev/null "etc/systemd/system/systemd-$unit.service"
done
echo '127.0.0.1 localhost machine' >etc/hosts
echo machine >etc/hostname
: >etc/resolv.conf

mkdir old
pivot_root . old
umount --lazy /old
exec env -i container=wake-test /usr/bin/setpriv \
  --bounding-set=-sys_module,-sys_time,-sys_boot,-sys_rawio,-syslog,-audit_control,-audit_read \
  /lib/systemd/systemd --unit=multi-user.target
