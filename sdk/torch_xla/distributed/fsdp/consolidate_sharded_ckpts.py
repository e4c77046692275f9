from localneuron.frontends.torch.xla.distributed.fsdp.checkpoints import main

if __name__ == "__main__":
    main()
