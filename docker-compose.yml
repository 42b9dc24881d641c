services:
  weirgate:
    build:
      context: .
      args:
        BUILDER: ${BUILDER:-rust:1-bookworm}
        PROFILE: ${PROFILE:-release}
    image: weirgate
    restart: unless-stopped
    environment:
      # The names by which devices reach this machine, separated by commas.
      WEIRGATE_HOSTNAME: ${WEIRGATE_HOSTNAME:-localhost}
      # A published port is not loopback to the container. Only this machine and the containers
      # of this project can reach it.
      WEIRGATE_ADMIN_CLEARTEXT: "true"
    ports:
      - "8883:8883"
      - "8443:8443"
      - "127.0.0.1:8080:8080"
    volumes:
      - data:/data
      - ./certs:/certs:ro
    stop_grace_period: 30s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  data:
