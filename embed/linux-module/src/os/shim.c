// SPDX-License-Identifier: MIT OR GPL-2.0

/*
 * What Rust cannot reach in Linux 6.12: macros, inline functions, and the
 * structures of PCI. ffi.rs declares the shim_ functions.
 */

#include <linux/debugfs.h>
#include <linux/delay.h>
#include <linux/io.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/seq_file.h>
#include <linux/workqueue.h>

/* Defined in Rust. */
void *mthca_echo_probe(struct pci_dev *pdev);
void mthca_echo_remove(void *binding);
int mthca_echo_show(struct seq_file *file, void *source);

static struct dentry *debugfs_dir;

static int probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	void *binding = mthca_echo_probe(pdev);

	if (IS_ERR(binding))
		return PTR_ERR(binding);
	pci_set_drvdata(pdev, binding);
	return 0;
}

static void remove(struct pci_dev *pdev)
{
	mthca_echo_remove(pci_get_drvdata(pdev));
}

/* The card would lose its firmware's state, and the driver would not know. */
static int refuse_suspend(struct device *dev)
{
	dev_err(dev, "cannot suspend; unbind the card first\n");
	return -EBUSY;
}

static const struct dev_pm_ops pm_ops = {
	.prepare = refuse_suspend,
};

static const struct pci_device_id ids[] = {
	{ PCI_VDEVICE(MELLANOX, PCI_DEVICE_ID_MELLANOX_TAVOR) },
	{ }
};
MODULE_DEVICE_TABLE(pci, ids);

static struct pci_driver driver = {
	.name = KBUILD_MODNAME,
	.id_table = ids,
	.probe = probe,
	.remove = remove,
	.driver.pm = &pm_ops,
};

int shim_register(void)
{
	int err;

	debugfs_dir = debugfs_create_dir(KBUILD_MODNAME, NULL);
	err = pci_register_driver(&driver);
	if (err)
		debugfs_remove(debugfs_dir);
	return err;
}

void shim_unregister(void)
{
	pci_unregister_driver(&driver);
	debugfs_remove(debugfs_dir);
}

struct device *shim_pci_device(struct pci_dev *pdev)
{
	return &pdev->dev;
}

struct pci_dev *shim_pci_upstream_bridge(struct pci_dev *pdev)
{
	return pci_upstream_bridge(pdev);
}

u64 shim_pci_resource_len(struct pci_dev *pdev, int bar)
{
	return pci_resource_len(pdev, bar);
}

u32 shim_readl(const void __iomem *address)
{
	return readl(address);
}

void shim_writel(u32 value, void __iomem *address)
{
	writel(value, address);
}

void shim_writeq(u64 value, void __iomem *address)
{
	writeq(value, address);
}

void shim_rmb(void)
{
	rmb();
}

void shim_wmb(void)
{
	wmb();
}

void shim_fsleep(unsigned long microseconds)
{
	fsleep(microseconds);
}

void shim_init_delayed_work(struct delayed_work *work, work_func_t function)
{
	INIT_DELAYED_WORK(work, function);
}

static int text_show(struct seq_file *file, void *unused)
{
	return mthca_echo_show(file, file->private);
}
DEFINE_SHOW_ATTRIBUTE(text);

struct dentry *shim_debugfs_create(struct pci_dev *pdev, void *source)
{
	return debugfs_create_file(pci_name(pdev), 0444, debugfs_dir, source,
				   &text_fops);
}

void shim_debugfs_remove(struct dentry *file)
{
	debugfs_remove(file);
}
