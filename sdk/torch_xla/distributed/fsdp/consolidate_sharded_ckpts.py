from localneuron.frontends.torch.training.distributed.fsdp.checkpoints import main

if __name__ == "__main__":
    main()
