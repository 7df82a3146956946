# FUSE, with privilege separation.
#   RPC_CLIENT_SECRET=$(openssl rand -hex 16) docker compose -f compose.fuse.yaml up
services:
  computerd:
    image: computerd
    environment:
      FUSE_MOUNT: fuse
      RPC_CLIENT_SECRET: ${RPC_CLIENT_SECRET:?set RPC_CLIENT_SECRET}
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["workspace:/workspace", "state:/var/lib/computerd"]
    read_only: true
    tmpfs: ["/tmp:exec,mode=1777"]
    devices: ["/dev/fuse"]
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETPCAP, SETUID, SYS_ADMIN, SYS_NICE]
    # Docker's AppArmor profile forbids every mount.
    security_opt: ["no-new-privileges:true", "apparmor:unconfined"]
    # STOP_GRACE_MS, and 15 s for the daemon's own stop.
    stop_grace_period: 20s
    restart: unless-stopped

volumes:
  workspace:
  state:
