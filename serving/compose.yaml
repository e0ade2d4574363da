# Serves ../saved_models/selfjig with the stock TF-Serving image:  docker compose -f serving/compose.yaml up
# It has no authentication, so the ports are on loopback. SELFJIG_BIND=0.0.0.0 opens them to the network.
services:
  selfjig:
    image: tensorflow/serving:${TF_SERVING_TAG:-2.20.0}
    entrypoint: tensorflow_model_server
    init: true # the server has no SIGTERM handler, so as PID 1 it would ignore the signal
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/config/models.config
      - --model_config_file_poll_wait_seconds=30
      - --monitoring_config_file=/config/monitoring.config
      # Batching pays on a GPU, but one unreadable image then fails every request that is merged with it.
      # - --enable_batching
      # - --batching_parameters_file=/config/batching.config
    ports:
      - ${SELFJIG_BIND:-127.0.0.1}:8500:8500
      - ${SELFJIG_BIND:-127.0.0.1}:8501:8501
    volumes:
      - ${SELFJIG_MODELS:-../saved_models/selfjig}:/models/selfjig:ro
      - ./config:/config:ro
    read_only: true
    tmpfs: [/tmp]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
