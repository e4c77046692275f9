from localneuron.frontends.torch.xla.distributed.fsdp_checkpoints import main

if __name__ == "__main__":
    main()
